"""Hooks for `scripts.regression` that note what a worker sees, and the checks of what they noted."""

import json
from collections import Counter
from hashlib import sha256
from itertools import islice
from pathlib import Path

import torch

import gossipjob
from tests.worker import scripts


def assert_equal(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def note_samples(gossip, samples, **_):
    with Path(f"samples-{gossip.index}").open("a") as file:
        print(*samples.tolist(), file=file)


def seen_batches(job):
    return Counter(line for file in job.folder.glob("samples-*") for line in file.read_text().splitlines())


def assert_epochs_are_whole_with_few_repeats(job, epochs):
    model = torch.nn.Linear(1, 1)
    with gossipjob.Gossip(model, torch.optim.SGD(model.parameters()), steps=1) as alone:
        batches = islice(alone.batches(range(scripts.SAMPLES), 8), epochs * scripts.SAMPLES // 8)
        expected = {" ".join(map(str, batch.tolist())) for batch in batches}
    seen = seen_batches(job)
    assert not expected - seen.keys()
    assert 1 - len(seen) / seen.total() < 0.02


def note_state(gossip, model, optimizer, scheduler, scaler, state, **_):
    found = {
        "job_id": gossip.job_id,
        "job_step": gossip.job_step,
        "workers": gossip.workers,
        "adam_step": max((each["step"].item() for each in optimizer.state.values()), default=0),
        "schedule": scheduler.last_epoch,
        "scale": scaler.get_scale(),
        "batches_tracked": model[1].num_batches_tracked.item(),
        "furthest": state["furthest"],
    }
    Path(f"state-{gossip.index}.json").write_text(json.dumps(found))


def state_of(job, index):
    return json.loads((job.folder / f"state-{index}.json").read_text())


def assert_took_a_trained_state(job, index, least):
    state = state_of(job, index)
    assert min(state["job_step"], state["adam_step"], state["batches_tracked"], state["furthest"]) >= least
    assert state["schedule"] == state["job_step"]
    assert state["scale"] > 65536
    assert scripts.loss_of(job.saved(f"first-{index}")) < 0.3


def fingerprint(model):
    return sha256(b"".join(each.cpu().numpy().tobytes() for each in model.state_dict().values())).hexdigest()


def write(name, *values):
    with Path(name).open("a") as file:
        print(*values, file=file)


def lines(job, name):
    return (job.folder / name).read_text().splitlines()
