{{- if eq .Values.mode "serve" }}
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ include "outrider.name" . }}
  labels: {{- include "outrider.labels" . | nindent 4 }}
spec:
  # Or else a new image would reach the server and not the cluster.
  upgradeStrategy: {type: Recreate}
  {{- include "outrider.cluster" . | nindent 2 }}
{{- end }}
