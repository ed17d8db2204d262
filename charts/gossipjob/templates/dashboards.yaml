{{- if .Values.monitoring.dashboards }}
{{- range $path, $_ := .Files.Glob "monitoring/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-dashboard-{{ base $path | trimPrefix "gossipjob-" | trimSuffix ".json" }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "gossipjob.labels" $ | nindent 4 }}
    grafana_dashboard: "1"  # Grafana's sidecar loads what has this.
data: {{- ($.Files.Glob $path).AsConfig | nindent 2 }}
{{- end }}
{{- end }}
