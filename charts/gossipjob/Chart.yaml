apiVersion: v2
name: gossipjob
description: An operator that trains PyTorch models by gossip, on workers that may come and go.
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
