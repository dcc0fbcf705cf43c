{{- if .Values.networkPolicy.enabled }}
{{- $name := include "outrider.name" . }}
# Ray's ports run code for whoever has the token, which travels unencrypted.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "outrider.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "outrider.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "outrider.labels" . | nindent 14 }}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote .Values.networkPolicy.operatorNamespace }}}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - port: 8265
{{- /* An empty list of sources would admit everyone. */}}
{{- if and (eq .Values.mode "serve") .Values.networkPolicy.clients }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-server
  labels: {{- include "outrider.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "outrider.serverLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{- toYaml .Values.networkPolicy.clients | nindent 8 }}
      ports:
        - port: http
{{- end }}
{{- end }}
