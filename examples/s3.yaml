# The model and the checkpoints go to S3, with no key in the cluster: on EKS the service account stands for
# an IAM role. The role must be able to list the bucket, and to get, put and delete in the folder.
# For GCS on GKE, use a gs:// URL and grant the service account access through Workload Identity.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: trainer
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/trainer
---
apiVersion: gossipjob.dev/v1alpha1
kind: GossipJob
metadata:
  name: s3
spec:
  workers: 4
  image: gossipjob-worker:0.1.0
  command: [python, -m, gossipjob.examples.gpt]
  output:
    url: s3://your-bucket/gpt/run-1
  template:
    spec:
      serviceAccountName: trainer
