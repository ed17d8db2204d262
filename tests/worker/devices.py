"""Runs a test of a worker's two processes on the CPU, and again on two GPUs if there are any."""

import os

import pytest
import torch

TWO_GPUS = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]
DEVICES = ["cpu", pytest.param("cuda", marks=TWO_GPUS)]


def own_device(kind):
    return torch.device("cuda", int(os.environ["GOSSIP_PROCESS"])) if kind == "cuda" else torch.device(kind)
