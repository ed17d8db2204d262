"""Measures a worker's peak host memory on a CPU, in bytes a weight beyond plain training with AdamW.

    python -m bench.memory

Worker 0 mixes with three peers. Then it saves a checkpoint and serves a fifth worker's join, at once.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import gossipjob

LAYERS, WIDTH, PORT = 64, 1024, 7460


def peak_bytes():
    """Since the last call."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return int(status["VmHWM"].split()[0]) * 1024


def environment(index, out):
    return {
        "GOSSIP_INDEX": str(index),
        "GOSSIP_WORKERS": "4",
        "GOSSIP_LISTEN": f"127.0.0.1:{PORT + index}",
        "GOSSIP_PEERS": f"127.0.0.1:{PORT}",
        "GOSSIP_OUT": out,
        "GOSSIP_TIMEOUT": "60",
        "GOSSIP_CHECKPOINT_SECONDS": "3600",
    }


def learner():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        for each in model.parameters():  # the gradients stay, so that they never hide the peak
            each.grad = torch.randn_like(each) if each.grad is None else each.grad
        optimizer.step()
        time.sleep(0.5)

    return model, optimizer, step


def be_a_peer():
    model, optimizer, step = learner()
    with gossipjob.Gossip(model, optimizer, steps=10**6) as gossip:
        while True:
            step()
            gossip.step()


def measure(out, peers):
    def start(index):
        command = [sys.executable, "-m", "bench.memory", "peer"]
        peers.append(subprocess.Popen(command, env=os.environ | environment(index, out)))

    def report(what):
        print(f"{what}: {(peak_bytes() - plain) / (LAYERS * WIDTH**2):.1f}", flush=True)

    for index in (1, 2, 3):
        start(index)
    model, optimizer, step = learner()
    step(), peak_bytes(), step()
    plain = peak_bytes()
    os.environ.update(environment(0, out))
    with gossipjob.Gossip(model, optimizer, steps=10**6) as gossip:
        for _ in range(30):
            step()
            gossip.step()
        worker = gossip._role.worker
        assert [edge.channel.sweeps > 1 for edge in worker.mesh.edges.values()] == [True] * 3
        report("mixing with three peers")

        # The moment is forced, as a join and a checkpoint meet only by chance.
        for peer in peers:  # or the newcomer might ask one of them
            peer.kill()
        references = list(worker.mixer._arithmetic._references.values())
        start(4)
        while worker.handover._requests.empty():
            assert peers[-1].poll() is None
            time.sleep(0.01)
        worker.checkpoint()
        worker.handover.answer(worker.snapshot)
        worker.checkpoints.wait()
        while worker.handover.busy:
            time.sleep(0.01)
        report(f"with {len(references)} references, a checkpoint and a join")
        peers[-1].kill()
        raise InterruptedError


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:]:
        be_a_peer()
    processes = []
    try:
        with tempfile.TemporaryDirectory() as folder:
            measure(folder, processes)
    except InterruptedError:
        pass  # which ends the job without a final model
    finally:
        for process in processes:
            process.kill()
