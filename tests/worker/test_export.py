"""The script's own final files: in the output before the job is done, and always of the final model."""

import os
import signal
from functools import partial
from pathlib import Path

import fsspec
import pytest
import torch
from safetensors.torch import load, save_file
from torch import nn

from gossipjob import Gossip, GossipError, Trainer
from gossipjob.io import exports
from gossipjob.io.output import Output
from gossipjob.io.snapshot import Snapshot
from tests.worker import scripts
from tests.worker.probes import assert_equal


def write(model, folder, by="0"):
    (folder / "deep/er").mkdir(parents=True)
    (folder / f"deep/er/by-{by}").write_text(by)
    save_file(model.state_dict(), folder / "weights.safetensors")


def exporter_of(out):
    """Checks that the export is whole, of one worker and of the final model. Returns that worker."""
    storage, root = fsspec.url_to_fs(str(out))
    mark, weights = sorted(storage.find(f"{root}/export"))
    final = load(storage.cat_file(f"{root}/model.safetensors"))
    assert_equal(load(storage.cat_file(weights)), final)
    assert not storage.find(f"{root}/.export/offers")
    return mark.removeprefix(f"{root}/export/deep/er/by-")


def train(out, export):
    model, steps = nn.Linear(2, 1), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Gossip(model, optimizer, steps=3, out=out, export=lambda folder: export(model, folder)) as gossip:
        while not gossip.done:
            model(torch.ones(2)).backward()
            optimizer.step()
            gossip.step()
            steps += 1
    return steps


@pytest.mark.parametrize("scheme", ["", "memory://"])
@pytest.mark.parametrize("error", [KeyError("pad_token"), SystemExit(0)], ids=repr)
def test_a_failed_export_fails_the_job_and_a_second_run_only_exports(tmp_path, scheme, error):
    def fail(model, folder):
        write(model, folder, by="failure")
        model.weight.data.fill_(7)
        raise error

    out = f"{scheme}{tmp_path}/out"
    with pytest.raises(GossipError, match=f"export failed with {type(error).__name__}.*in a checkpoint"):
        train(out, fail)
    assert not Output(out).exists("model.safetensors")
    assert not Output(out).exists("export")
    assert train(out, write) == 0
    assert exporter_of(out) == "0"
    assert (Output(out).load("model.safetensors").tensors["weight"] < 1).all()


def test_removing_the_model_has_it_exported_again_in_place_of_our_files_alone(tmp_path):
    def earlier(model, folder):
        write(model, folder / "weights.safetensors", by="earlier")  # a folder, where a file will be
        (folder / "deep").touch()  # and the other way round

    train(out := tmp_path / "out", earlier)
    for by in ("second", "third"):
        (notes := out / "export/notes").write_text("the user's")
        (out / "model.safetensors").unlink()
        assert train(out, partial(write, by=by)) == 0
        assert notes.read_text() == "the user's"
        notes.unlink()
        assert exporter_of(out) == by


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_the_first_whole_offer_is_the_one_delivered_whoever_delivers(tmp_path, scheme):
    output = Output(f"{scheme}{tmp_path}/out")

    def offer(by):
        write(model := nn.Linear(2, 1), Path(by), by)
        exports.offer(output, Snapshot({}, model.state_dict()), Path(by))

    offer("first")
    offer("second")
    assert exports.deliver(output)
    offer("thawed")
    assert not exports.deliver(output)
    assert exporter_of(output.url) == "first"


def test_half_weights_are_exported_as_their_masters():
    model = nn.Linear(2, 1)
    Trainer(
        model,
        torch.optim.SGD(model.parameters(), 0.1),
        lambda model, batch: model(batch).mean(),
        steps=2,
        precision="bf16",
        half_weights=True,
        out="out",
        export=lambda folder: write(model, folder),
    ).fit(torch.randn(8, 2), 4)
    assert exporter_of(Path("out").absolute()) == "0"


def exporting(fault):
    """Worker 0 suffers the fault: in its export, or once it has delivered one file."""
    seen = {}

    def export(folder):
        assert seen["gossip"].leader
        write(seen["model"], folder, by=str(index := seen["gossip"].index))
        if index == 0 and fault == "delivery":
            copy = Output.copy
            Output.copy = lambda *names: (copy(*names), os.kill(os.getpid(), signal.SIGKILL))
        elif index == 0:
            os.kill(os.getpid(), fault)

    scripts.regression(steps=30, on_entry=seen.update, export=export)


@pytest.mark.parametrize(("fault", "exporter"), [(signal.SIGKILL, "1"), ("delivery", "0")])
def test_another_worker_takes_over_from_an_exporter_that_dies(job, fault, exporter):
    workers = job.start_all(3, script=exporting, fault=fault)
    assert [worker.exit_code() for worker in workers] == [-signal.SIGKILL, 0, 0]
    assert exporter_of(job.out) == exporter


def test_an_exporter_that_thaws_after_the_end_changes_nothing(job):
    frozen, other = job.start_all(2, script=exporting, fault=signal.SIGSTOP, env={"TIMEOUT": 2})
    assert other.exit_code() == 0
    frozen.signal(signal.SIGCONT)
    assert frozen.exit_code() == 0
    assert exporter_of(job.out) == "1"
    assert_equal(job.saved("last-0"), job.model())
