{{- if and (eq .Values.mode "serve") .Values.monitoring.dashboard }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "outrider.name" . }}-dashboard
  labels:
    {{- include "outrider.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  outrider.json: {{ .Files.Get "dashboards/outrider.json" | quote }}
{{- end }}
{{- if and (eq .Values.mode "serve") .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "outrider.name" . }}
  labels: {{- include "outrider.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "outrider.serverLabels" . | nindent 6 }}
  endpoints:
    - port: http
      authorization:
        credentials: {name: {{ quote .Values.secrets.apiKey }}, key: api_key}
{{- end }}
