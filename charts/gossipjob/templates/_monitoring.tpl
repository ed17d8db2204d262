{{- define "gossipjob.monitoringMetadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels: {{- merge (include "gossipjob.labels" . | fromYaml) .Values.monitoring.labels | toYaml | nindent 2 }}
{{- end }}
