{{- if not (has .Values.mode (list "serve" "batch")) }}
{{- fail "mode must be serve or batch" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "outrider.name" . }}-config
  labels: {{- include "outrider.labels" . | nindent 4 }}
data:
  config.yaml: {{ toPrettyJson .Values.config | quote }}
  # Without this file in its home, Ray's head asks the cloud metadata addresses which provider it is on.
  ray_bootstrap_config.yaml: "{}"
