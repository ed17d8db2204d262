# Eight GPUs on spot nodes. A preempted worker is replaced at once, and the others do not wait for it.
# The node selector and the toleration are GKE's; use your cloud's.
apiVersion: gossipjob.dev/v1alpha1
kind: GossipJob
metadata:
  name: spot-gpus
spec:
  workers: 8
  gpusPerWorker: 1
  image: gossipjob-worker:0.1.0  # Built with CUDA, and pushed where the nodes can pull it.
  command: [python, -m, gossipjob.examples.gpt, --steps, "20000", --precision, bf16]
  output:
    claimName: shared-models  # ReadWriteMany, or all workers would have to share a node.
  checkpoint:
    intervalSeconds: 120
  activeDeadlineSeconds: 86400
  ttlSecondsAfterFinished: 604800
  template:
    spec:
      nodeSelector:
        cloud.google.com/gke-spot: "true"
      tolerations:
        - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          resources:
            limits: {cpu: 4, memory: 16Gi}
