image:
  repository: gossipjob-operator
  tag: ""  # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The namespaces whose jobs this release runs, with Roles in each. Empty: all, with a ClusterRole.
watchNamespaces: []

crd:
  # The CRD, and the roles that let a namespace's editors and viewers use it. A cluster has one set:
  # turn this off in every release but the first.
  install: true

# How often a job's progress is read from its workers, and so the most often its status is written for it.
pollSeconds: 10

monitoring:
  # These two are left out where prometheus-operator's CRDs are absent.
  podMonitors: true
  alerts: true
  # On both, for your Prometheus to select them. kube-prometheus-stack wants {release: ITS-RELEASE}.
  labels: {}
  interval: 15s
  # Where you serve a copy of docs/runbooks.md.
  runbookUrl: docs/runbooks.md
  # ConfigMaps for Grafana's sidecar.
  dashboards: true

resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 512Mi}

# OpenShift picks the user itself: set runAsUser to null there.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  seccompProfile: {type: RuntimeDefault}

podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
