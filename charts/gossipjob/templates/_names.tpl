{{- define "gossipjob.name" -}}
{{ .Release.Name }}-operator
{{- end }}

{{- define "gossipjob.selector" -}}
app.kubernetes.io/name: gossipjob
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gossipjob.labels" -}}
{{ include "gossipjob.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
