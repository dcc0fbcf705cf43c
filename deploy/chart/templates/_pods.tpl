{{/* What all pods share. Each template takes the root, unless it says otherwise. */}}

{{- define "outrider.name" -}}
{{- if not (regexMatch "^[a-z]([-a-z0-9]{0,45}[a-z0-9])?$" .Release.Name) -}}
{{- fail "KubeRay needs a release name of at most 47 lower-case letters, digits and dashes, with a letter first" -}}
{{- end -}}
{{ .Release.Name }}
{{- end }}

{{- define "outrider.labels" -}}
outrider/release: {{ include "outrider.name" . | quote }}
{{- end }}

{{- define "outrider.serverLabels" -}}
{{ include "outrider.labels" . }}
outrider/part: server
{{- end }}

{{/* Takes the root and a family. */}}
{{- define "outrider.image" -}}
{{- $root := first . -}}
{{ $root.Values.image.repository }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}-{{ last . }}
{{- end }}

{{- define "outrider.containerSecurity" -}}
runAsNonRoot: true
runAsUser: 1000
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}

{{- define "outrider.env" -}}
- {name: HOME, value: /home/outrider}
- {name: HF_HOME, value: /models}
- {name: QEFF_HOME, value: /models/qefficient}
- {name: RAY_USAGE_STATS_ENABLED, value: "0"}
{{- /* Or else `ray start` would report that the statistics are off. */}}
- {name: RAY_USAGE_STATS_REPORT_URL, value: ""}
{{- /* gRPC's fork handlers sometimes crash the process that Ray starts for a new client. */}}
- {name: GRPC_ENABLE_FORK_SUPPORT, value: "0"}
{{- /* The vendors' images have their own patch releases of Python. */}}
- {name: RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL, value: minor}
{{- end }}

{{/* Takes the root and a family. The container's own variables may follow. */}}
{{- define "outrider.container" -}}
{{- $root := first . -}}
image: {{ include "outrider.image" . | quote }}
securityContext: {{- include "outrider.containerSecurity" $root | nindent 2 }}
volumeMounts:
  - {name: config, mountPath: /etc/outrider, readOnly: true}
  - {name: config, mountPath: /home/outrider/ray_bootstrap_config.yaml, subPath: ray_bootstrap_config.yaml}
  - {name: models, mountPath: /models}
  {{- if $root.Values.volumes.data }}
  - {name: data, mountPath: /data}
  {{- end }}
{{- with $root.Values.secrets.environment }}
envFrom:
  - secretRef: {name: {{ quote . }}}
{{- end }}
env: {{- include "outrider.env" $root | nindent 2 }}
{{- end }}

{{- define "outrider.pod" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
volumes:
  - name: config
    configMap: {name: {{ include "outrider.name" . }}-config}
  - name: models
    {{- with .Values.volumes.modelCache }}
    persistentVolumeClaim: {claimName: {{ quote . }}}
    {{- else }}
    emptyDir: {}
    {{- end }}
  {{- with .Values.volumes.data }}
  - name: data
    persistentVolumeClaim: {claimName: {{ quote . }}}
  {{- end }}
{{- end }}
