{{- if eq .Values.mode "batch" }}
{{- $input := required "batch.input must be a path or a URL" .Values.batch.input }}
{{- $output := required "batch.output must be a path or a URL" .Values.batch.output }}
{{- $words := list "outrider batch --config=/etc/outrider/config.yaml" }}
{{- range concat (list "-i" $input "-o" $output) .Values.batch.flags }}
{{- $words = append $words (toString . | replace "'" "'\\''" | squote) }}
{{- end }}
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: {{ include "outrider.name" . }}
  labels: {{- include "outrider.labels" . | nindent 4 }}
spec:
  entrypoint: {{ join " " $words | quote }}
  backoffLimit: {{ int .Values.batch.backoffLimit }}
  shutdownAfterJobFinishes: true
  rayClusterSpec: {{- include "outrider.cluster" . | nindent 4 }}
  submitterPodTemplate:
    metadata:
      labels: {{- include "outrider.labels" . | nindent 8 }}
    spec:
      {{- include "outrider.pod" . | nindent 6 }}
      automountServiceAccountToken: false
      restartPolicy: Never
      containers:
        - name: submitter
          resources:
            limits: {cpu: 500m, memory: 1Gi}
          {{- include "outrider.container" (list . "cpu") | nindent 10 }}
{{- end }}
