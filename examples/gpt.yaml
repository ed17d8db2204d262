# The built-in GPT on CPUs. It leaves gpt/model.safetensors and gpt/summary.json on the claim.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: models
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
---
apiVersion: gossipjob.dev/v1alpha1
kind: GossipJob
metadata:
  name: gpt
spec:
  workers: 3
  image: gossipjob-worker:0.1.0
  command: [python, -m, gossipjob.examples.gpt, --steps, "600"]
  output:
    claimName: models
  template:
    spec:
      containers:
        - name: worker
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 2Gi}
