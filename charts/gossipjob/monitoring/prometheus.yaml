# A configuration for a plain Prometheus that runs in the cluster, and may list and watch pods.
# The chart's PodMonitors take their relabelling from here.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: gossipjob-workers
    kubernetes_sd_configs:
      - role: pod
        selectors: [{role: pod, label: gossipjob.dev/name}]
    relabel_configs:
      # A pod that has ended may have passed its address on.
      - source_labels:
          - __meta_kubernetes_pod_phase
          - __meta_kubernetes_pod_container_name
          - __meta_kubernetes_pod_container_port_name
        regex: Running;worker;metrics
        action: keep
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_label_gossipjob_dev_name], target_label: gossipjob}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}

  - job_name: gossipjob-operator
    honor_labels: true  # `namespace` is the job's, not the operator's.
    kubernetes_sd_configs:
      - role: pod
        selectors: [{role: pod, label: app.kubernetes.io/name=gossipjob}]
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_phase, __meta_kubernetes_pod_container_port_name]
        regex: Running;metrics
        action: keep
