{{- if eq .Values.mode "serve" }}
{{- $name := include "outrider.name" . }}
# The server owns the service's actors. When the head is replaced it fails its liveness probe,
# and its restart builds the service again on the new cluster.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-server
  labels: {{- include "outrider.labels" . | nindent 4 }}
spec:
  replicas: 1
  strategy: {type: Recreate} # the cluster need not have room for two services
  progressDeadlineSeconds: {{ add .Values.server.startupSeconds .Values.server.drainSeconds }}
  selector:
    matchLabels: {{- include "outrider.serverLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "outrider.serverLabels" . | nindent 8 }}
      annotations:
        outrider/config: {{ toJson .Values.config | sha256sum | quote }} # a new config restarts the server
    spec:
      {{- include "outrider.pod" . | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add .Values.server.drainSeconds 30 }}
      containers:
        - name: server
          command:
            - outrider
            - serve
            - --config=/etc/outrider/config.yaml
            - --address=ray://{{ $name }}-head-svc:10001
            - --host=0.0.0.0
            - --port={{ int .Values.server.port }}
            - --drain-seconds={{ int .Values.server.drainSeconds }}
          ports:
            - {name: http, containerPort: {{ int .Values.server.port }}}
          resources:
            limits: {{- toYaml .Values.server.limits | nindent 14 }}
          startupProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 8
            periodSeconds: 10
            failureThreshold: {{ max 1 (div .Values.server.startupSeconds 10) }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 8
            periodSeconds: 10
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 8
            periodSeconds: 10
            failureThreshold: 12 # a lost scheduler gets two minutes to be replaced without a restart
            terminationGracePeriodSeconds: 30 # a lost service has nothing to drain
          {{- include "outrider.container" (list . "cpu") | nindent 10 }}
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote .Values.secrets.rayToken }}, key: auth_token}
            - name: OUTRIDER_API_KEY
              valueFrom:
                secretKeyRef:
                  name: {{ required "secrets.apiKey must name a Secret" .Values.secrets.apiKey | quote }}
                  key: api_key
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "outrider.serverLabels" . | nindent 4 }}
spec:
  selector: {{- include "outrider.serverLabels" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.server.port }}, targetPort: http}
{{- end }}
