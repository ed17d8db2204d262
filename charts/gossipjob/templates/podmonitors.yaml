{{- if and .Values.monitoring.podMonitors (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor") }}
{{- /* The rules of the plain configuration, in prometheus-operator's spelling. */}}
{{- $plain := .Files.Get "monitoring/prometheus.yaml" | replace "source_labels" "sourceLabels" | replace "target_label" "targetLabel" | fromYaml }}
{{- $relabelings := dict }}
{{- range $plain.scrape_configs }}
{{- $_ := set $relabelings .job_name .relabel_configs }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}-workers
  {{- include "gossipjob.monitoringMetadata" . | nindent 2 }}
spec:
  namespaceSelector:
    {{- with .Values.watchNamespaces }}
    matchNames: {{ toJson . }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchExpressions: [{key: gossipjob.dev/name, operator: Exists}]
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.monitoring.interval }}
      relabelings: {{- get $relabelings "gossipjob-workers" | toYaml | nindent 8 }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "gossipjob.name" . }}
  {{- include "gossipjob.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "gossipjob.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.monitoring.interval }}
      honorLabels: true  # `namespace` is the job's, not the operator's.
{{- end }}
