{{/* The spec of a RayCluster, on its own or inside a RayJob. */}}
{{- define "outrider.cluster" -}}
rayVersion: {{ quote .Values.rayVersion }}
authOptions:
  mode: token
  secretName: {{ required "secrets.rayToken must name a Secret" .Values.secrets.rayToken | quote }}
{{- if .Values.autoscaling.enabled }}
enableInTreeAutoscaling: true
autoscalerOptions:
  version: v2
  idleTimeoutSeconds: {{ .Values.autoscaling.idleTimeoutSeconds | int }}
  securityContext: {{- include "outrider.containerSecurity" . | nindent 4 }}
  env: {{- include "outrider.env" . | nindent 4 }}
{{- end }}
headGroupSpec:
  rayStartParams: {disable-usage-stats: "true"}
  {{- include "outrider.group" (list . "head" .Values.head) | nindent 2 }}
workerGroupSpecs:
{{- range $name, $group := .Values.workers }}
{{- if gt (int $group.minReplicas) (int $group.maxReplicas) }}
{{- fail (printf "workers.%s has minReplicas above maxReplicas" $name) }}
{{- end }}
{{- if $group.maxReplicas }}
  - groupName: {{ quote $name }}
    replicas: {{ int $group.minReplicas }}
    minReplicas: {{ int $group.minReplicas }}
    maxReplicas: {{ int $group.maxReplicas }}
    rayStartParams: {}
    {{- include "outrider.group" (list $ $name $group) | nindent 4 }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the root, the group's name and its values. */}}
{{- define "outrider.group" -}}
{{- $root := first . -}}
{{- $name := index . 1 -}}
{{- $group := last . -}}
labels:
  outrider/group: {{ quote $name }}
resources:
  {{- range $resource, $amount := $group.rayResources }}
  {{ $resource }}: {{ quote $amount }}
  {{- end }}
template:
  metadata:
    labels: {{- include "outrider.labels" $root | nindent 6 }}
  spec:
    {{- include "outrider.pod" $root | nindent 4 }}
    {{- if ne $name "head" }}
    automountServiceAccountToken: false
    {{- end }}
    {{- with $group.nodeSelector }}
    nodeSelector: {{- toYaml . | nindent 6 }}
    {{- end }}
    {{- with $group.tolerations }}
    tolerations: {{- toYaml . | nindent 6 }}
    {{- end }}
    containers:
      - name: ray
        resources:
          limits: {{- toYaml $group.limits | nindent 12 }}
        {{- include "outrider.container" (list $root $group.family) | nindent 8 }}
{{- end }}
