"""Trains a BatchNorm CNN on Fashion-MNIST with SGD and Lightning.

    gossipjob run --workers 4 --out runs/cnn examples/lightning_cnn.py

The data is Debian's package dataset-fashion-mnist, or any folder with the same four files.
`Classifier.load_from_checkpoint("runs/cnn/export/model.ckpt")` then loads the result.
"""

import argparse
import gzip
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gossipjob.integrations.lightning import GossipStrategy


def read(folder, part):
    def values(kind, header_bytes):
        content = gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header_bytes)

    return TensorDataset(values("images-idx3", 16).view(-1, 1, 28, 28), values("labels-idx1", 8).long())


def block(inputs, outputs, stride):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(block(1, 16, 2), block(16, 32, 2), block(32, 32, 1), nn.Flatten())
        self.head = nn.Linear(32 * 7 * 7, 10)

    def forward(self, images):
        return self.head(self.features(images / 255))

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self(images), labels)

    def test_step(self, batch):
        images, labels = batch
        self.log("test_accuracy", (self(images).argmax(1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05, momentum=0.9, weight_decay=5e-4, nesterov=True)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, steps, cycle_momentum=False)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not (images := args.data / "train-images-idx3-ubyte.gz").exists():
        parser.error(f"there is no {images}. Install dataset-fashion-mnist with apt, or give --data.")

    lightning.seed_everything(args.seed)
    model = Classifier()
    trainer = lightning.Trainer(
        strategy=GossipStrategy(),
        max_epochs=args.epochs,
        enable_checkpointing=False,  # the job keeps checkpoints of its own
        enable_progress_bar=False,
        logger=False,
    )
    trainer.fit(model, DataLoader(read(args.data, "train"), batch_size=64, shuffle=True))
    test_loader = DataLoader(read(args.data, "t10k"), batch_size=500)
    [metrics] = trainer.test(model, test_loader)  # also goes to summary.json
