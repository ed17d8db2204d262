"""The training script of the tests' jobs: a small regression, with a place to inject faults."""

import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import gossipjob

ENDLESS = 10**7  # steps; such a job ends when a file named "stop" appears
SAMPLES = 800
FORKED_LOADER = {"num_workers": 1, "multiprocessing_context": "fork"}  # or its child would import torch anew


def make_data():
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(SAMPLES, 8, generator=generator)
    return x, (x @ torch.randn(8, 1, generator=generator)).tanh()


def make_model(width=32):
    return nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, 1))


def linear():
    """The least model and optimizer."""
    model = nn.Linear(2, 1)
    return model, torch.optim.SGD(model.parameters(), 0.1)


def loss_of(weights):
    """About 0.7 before training."""
    model, (x, y) = make_model(), make_data()
    model.load_state_dict(weights)
    return nn.functional.mse_loss(model.eval()(x), y).item()


def save(name, tensors):
    save_file({key: tensor.detach().clone() for key, tensor in tensors.items()}, f"{name}.safetensors")


def regression(
    steps=ENDLESS, pause=0.004, width=32, seed=None, on_entry=None, on_step=None, loader=None, **options
):
    """`on_entry` and `on_step` get this function's local variables. `on_step` may return True to break."""
    torch.set_num_threads(1)
    torch.seed() if seed is None else torch.manual_seed(seed)
    model = make_model(width)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, total_iters=steps)
    scaler = torch.amp.GradScaler("cpu", growth_interval=10, growth_factor=1.001)
    state = {"furthest": 0}
    data = torch.utils.data.TensorDataset(torch.arange(SAMPLES), *make_data())
    gossip = gossipjob.Gossip(
        model, optimizer, steps=steps, scheduler=scheduler, scaler=scaler, state=state, **options
    )
    with gossip:
        save(f"first-{gossip.index}", model.state_dict())
        if on_entry:
            on_entry(**locals())
        for taken, (samples, x, y) in enumerate(gossip.batches(data, batch_size=8, **loader or {})):  # noqa: B007
            loss = nn.functional.mse_loss(model(x), y)
            scaler.scale(loss).backward()
            if (on_step and on_step(**locals())) or Path("stop").exists():
                break
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            state["furthest"] = gossip.job_step
            time.sleep(pause)
            gossip.step(loss=loss)
    save(f"last-{gossip.index}", model.state_dict())
    gossip.report(**{f"leader_{gossip.index}": gossip.leader})
