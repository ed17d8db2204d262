# Your own script, with no image to build: it is mounted from a ConfigMap.
apiVersion: v1
kind: ConfigMap
metadata:
  name: own-script
data:
  train.py: |
    import torch
    import gossipjob

    torch.manual_seed(0)  # Every worker must see the same data set.
    x = torch.rand(4096, 1) * 6 - 3
    dataset = torch.utils.data.TensorDataset(x, x.sin())
    model = torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    with gossipjob.Gossip(model, optimizer, steps=2000) as gossip:
        for inputs, targets in gossip.batches(dataset, batch_size=32):
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            gossip.step(loss=loss)

    print("final error:", torch.nn.functional.mse_loss(model(x), x.sin()).item())
---
apiVersion: gossipjob.dev/v1alpha1
kind: GossipJob
metadata:
  name: own-script
spec:
  workers: 2
  image: gossipjob-worker:0.1.0
  command: [python, /script/train.py]
  output:
    discard: true
  template:
    spec:
      volumes:
        - {name: script, configMap: {name: own-script}}
      containers:
        - name: worker
          volumeMounts:
            - {name: script, mountPath: /script}
