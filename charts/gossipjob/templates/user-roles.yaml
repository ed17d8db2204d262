{{- if .Values.crd.install }}
# Kubernetes' own view role feeds edit, and edit feeds admin.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gossipjob-view
  annotations:
    helm.sh/resource-policy: keep  # As long as the jobs are.
  labels:
    {{- include "gossipjob.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [gossipjob.dev]
    resources: [gossipjobs, gossipjobs/status, gossipjobs/scale]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gossipjob-edit
  annotations:
    helm.sh/resource-policy: keep  # As long as the jobs are.
  labels:
    {{- include "gossipjob.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [gossipjob.dev]
    resources: [gossipjobs, gossipjobs/scale]
    verbs: [create, update, patch, delete, deletecollection]
{{- end }}
