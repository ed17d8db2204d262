"""Workers of several real processes, which all-reduce among themselves and count as one peer."""

import os
import signal
import time
from collections import Counter
from contextlib import nullcontext, suppress
from hashlib import sha256
from pathlib import Path
from threading import BrokenBarrierError

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gossipjob import Gossip, Trainer, gradients
from gossipjob.io.siblings import Siblings
from gossipjob.rules.arithmetic import Arithmetic
from gossipjob.rules.weights import Weights
from gossipjob.settings import Settings
from gossipjob.shards import Shards
from tests.worker import kinds, scripts
from tests.worker.job import CONTEXT, Job, eventually

TWO_GPUS = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]
DEVICES = ["cpu", pytest.param("cuda", marks=TWO_GPUS)]


def start(job, index, workers, processes=2, env=None, **options):
    """Like `gossipjob.spawn`, but forked, which is much quicker."""
    shared = {"PROCESSES": processes, "MEETING": job.folder / f"meeting-{len(job.workers)}"} | (env or {})
    return [job.start(index, workers, env=shared | {"PROCESS": each}, **options) for each in range(processes)]


def finish(processes):
    assert [each.exit_code() for each in processes] == [0] * len(processes)


def assert_equal(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def fingerprint(model):
    return sha256(b"".join(each.cpu().numpy().tobytes() for each in model.state_dict().values())).hexdigest()


def write(name, *values):
    with Path(name).open("a") as file:
        print(*values, file=file)


def lines(job, name):
    return (job.folder / name).read_text().splitlines()


def own_device(kind):
    return torch.device("cuda", int(os.environ["GOSSIP_PROCESS"])) if kind == "cuda" else torch.device(kind)


class Awkward(nn.Module):
    """All that an all-reduce can trip on. Which branch is used depends on the sample, and one never is."""

    def __init__(self):
        super().__init__()
        self.never, self.table = nn.Linear(4, 4), nn.Embedding(10, 4, sparse=True)
        self.branches = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.shared, self.head = nn.Linear(4, 4), nn.Linear(4, 1).double()

    def loss(self, sample):
        hidden = self.branches[int(sample) % 2](self.table(sample % 10)).tanh()
        for _ in range(2):
            hidden = checkpoint(self.shared, hidden, use_reentrant=True)
        return checkpoint(lambda x: self.head(x.double()), hidden, use_reentrant=True).square().mean()


def awkward(style, device, accumulate):
    gradients._BUCKET_BYTES = 64
    torch.manual_seed(int(os.environ["GOSSIP_PROCESS"]))
    model = Awkward().to(device := own_device(device))
    groups = [{"params": model.never.parameters(), "weight_decay": 1}]
    groups.append({"params": [each for name, each in model.named_parameters() if "never" not in name]})
    optimizer = torch.optim.SGD(groups, 0.1, momentum=0.5)
    rounds, take_part = [], gradients.Gradients.take_part
    gradients.Gradients.take_part = lambda *arguments: rounds.append(1) or take_part(*arguments)
    with Gossip(model, optimizer, steps=6) as gossip:
        samples = gossip.batches(range(100), shuffle=False)
        while not gossip.done:
            for left in reversed(range(accumulate)):
                quiet = style == "always no_sync" or (style == "no_sync" and left)
                with gossip.no_sync() if quiet else nullcontext():
                    (model.loss(next(samples).to(device)) / accumulate).backward()
            assert model.table.weight.grad.is_sparse
            optimizer.step()
            optimizer.zero_grad()
            gossip.step()
            write(f"trail-{gossip.process}", fingerprint(model))
    gossip.report(rounds=len(rounds))


@pytest.fixture(scope="module")
def awkward_alone(tmp_path_factory):
    with Job(tmp_path_factory.mktemp("alone")) as job:
        finish(start(job, 0, 1, processes=1, script=awkward, style="plain", device="cpu", accumulate=4))
        return job.model()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("style", "rounds"), [("no_sync", 6), ("plain", 12), ("always no_sync", 6)])
def test_two_processes_equal_one_with_twice_the_batch(job, awkward_alone, style, rounds, device):
    finish(start(job, 0, 1, script=awkward, style=style, device=device, accumulate=2))
    torch.testing.assert_close(job.model(), awkward_alone, atol=1e-5, rtol=0)
    assert lines(job, "trail-0") == lines(job, "trail-1")
    assert (job.summary()["rounds"], job.summary()["worker_steps"]) == (rounds, 6)


def test_two_processes_that_each_see_half_of_a_task_learn_all_of_it(job):
    names = ["tied", "lora", "channels last", "mixed types"]  # `Awkward` is the other kinds
    finish(start(job, 0, 1, script=kinds.train, names=names, steps=80))
    untrained, trained, x = kinds.build(names), kinds.build(names), kinds.inputs(80, size=512)
    trained.load_state_dict(job.model())
    assert [name for name in names if trained[name].loss(x) > 0.05 * untrained[name].loss(x)] == []


def overlapping():
    gradients._BUCKET_BYTES = 64
    model, events, start_sum = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), [], Siblings.start_sum
    Siblings.start_sum = lambda *arguments: events.append("all-reduce") or start_sum(*arguments)
    with Gossip(model, torch.optim.SGD(model.parameters()), steps=1) as gossip:
        hidden = model[0](torch.ones(4))
        hidden.register_hook(lambda _: events.append("backward"))
        model[1](hidden).sum().backward()
    assert events == ["all-reduce", "backward", "all-reduce"], gossip


def test_the_all_reduce_starts_while_backward_is_running(job):
    finish(start(job, 0, 1, script=overlapping))


def uneven(half_weights, device):
    """Micro-batches of unequal sizes, of which process 1 at times has none."""
    torch.manual_seed(0)
    model, data = nn.Linear(8, 1), scripts.make_data()[0]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"precision": "bf16", "half_weights": True} if half_weights else {}
    trainer = Trainer(
        model,
        optimizer,
        lambda model, x: model(x).square().mean(),
        steps=6,
        device=own_device(device),
        **options,
    )
    with trainer:
        while not (gossip := trainer.gossip).done:
            shares = [[data[:3], data[3:10]], [data[10:12], data[12:40]] if gossip.job_step % 2 else []]
            trainer.train_step(shares[gossip.process] if gossip.processes > 1 else shares[0] + shares[1])
            write(
                f"trail-{gossip.processes}-{gossip.process}", [each.tolist() for each in model.parameters()]
            )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("half_weights", "tolerance"), [(False, 1e-5), (True, 3e-3)])
def test_trainer_weighs_every_sample_of_the_worker_alike(job, half_weights, tolerance, device):
    options = {"script": uneven, "half_weights": half_weights, "device": device}
    finish(
        start(job, 0, 1, **options)
        + start(job, 0, 1, 1, {"OUT": "alone", "LISTEN": "", "PEERS": ""}, **options)
    )
    torch.testing.assert_close(job.model(), job.saved("alone/model"), atol=tolerance, rtol=0)
    assert lines(job, "trail-2-0") == lines(job, "trail-2-1")


def whole_batch(rule, barrier):
    """Each step of a worker is on the same 64 samples, which its processes share."""
    torch.manual_seed(0)
    model, (x, y) = nn.Sequential(nn.Linear(8, 200), nn.Tanh(), nn.Linear(200, 1)), scripts.make_data()
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=80)
    with Gossip(model, optimizer, steps=80, scheduler=scheduler, rule=rule) as gossip:
        scripts.save(f"untrained-{gossip.rank}", model.state_dict())
        rows = torch.arange(128).chunk(gossip.world_size)[gossip.rank]
        while not gossip.done:
            nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
            write(f"trail-{gossip.index}-{gossip.process}", fingerprint(model))
            time.sleep(0.002)  # for the threads that move the codes
            gossip.step()
            with suppress(
                BrokenBarrierError
            ):  # so that each worker does half of the job on a busy machine too
                barrier.wait()
        barrier.abort()
    gossip.report(loss=nn.functional.mse_loss(model(x[:128]), y[:128]))


@pytest.mark.parametrize("rule", ["pair", "push-sum"])
def test_two_workers_of_two_processes_match_two_of_one_with_twice_the_batch(tmp_path, rule):
    moves, losses = [], []
    for processes in (1, 2):
        (folder := tmp_path / str(processes)).mkdir()
        with Job(folder) as job:
            options = {"script": whole_batch, "rule": rule, "barrier": CONTEXT.Barrier(2 * processes)}
            finish(start(job, 0, 2, processes, **options) + start(job, 1, 2, processes, **options))
            untrained, summary = job.saved("untrained-0"), job.summary()
            moves.append(torch.cat([(job.model()[name] - untrained[name]).flatten() for name in untrained]))
            losses.append(summary["loss"])
            assert (summary["workers"], summary["job_step"]) == (2, 80)
            assert summary["worker_steps"] == pytest.approx(160, abs=10)
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
    assert (moves[1] - moves[0]).norm() < 0.03 * moves[0].norm()
    for index in range(2):
        assert lines(job, f"trail-{index}-0") == lines(job, f"trail-{index}-1")


def mix(tensors, arithmetic):
    """A peer's code is met in every way, over spans that cut through buckets."""
    peer = Arithmetic(Weights([tensor + 0.5 for tensor in tensors]))
    results = []
    for start, stop, bits in [(0, 8, 8), (1, 8, 2), (4, 6, 1), (0, 8, 2)]:
        own, theirs = arithmetic.encode(7, start, stop, bits), peer.encode(7, start, stop, bits)
        results += [own.data, arithmetic.distance(7, start, theirs)]
        arithmetic.pull(7, start, theirs, 0.1)
        arithmetic.average(7, start, own, theirs, 0.4)
        peer.average(7, start, theirs, own, 0.4)
    return results


def sharding(device):
    def make():
        torch.manual_seed(0)
        kernel = torch.randn(5, 5, 5, 5).to(memory_format=torch.channels_last)
        return [each.to(own_device(device)) for each in (torch.randn(700), kernel, torch.randn(500).double())]

    whole, shared, siblings = make(), make(), Siblings(Settings.read(), own_device(device))
    expected, shards = mix(whole, Arithmetic(Weights(whole))), Shards(shared, siblings)
    if siblings.number:
        while (order := siblings.next_order())[0] == "mix":
            shards.obey(**order[2])
    else:
        torch.testing.assert_close(mix(shared, shards), expected)
        shards.reunite()
        siblings.order("go on")
    assert_equal(shared, whole)
    assert sum(map(len, shards._references[7].values())) == 4
    siblings.close()


@pytest.mark.parametrize("device", DEVICES)
def test_shared_mixing_gives_the_same_bits_with_half_of_each_reference(job, device):
    finish(start(job, 0, 1, script=sharding, device=device))


def fusing():
    Arithmetic.fuse = lambda arithmetic, bits: write("fused", arithmetic.weights.shards, bits)
    own_loop()


def test_every_process_compiles_its_kernels_if_its_worker_may_have_peers(job):
    alone = start(job, 0, 1, 1, {"OUT": "alone", "LISTEN": "", "PEERS": ""}, script=fusing)
    finish(start(job, 0, 1, env={"BITS": 4}, script=fusing) + alone)
    assert lines(job, "fused") == ["2 4", "2 4"]


def watch(gossip, model, optimizer, scaler, state, samples, taken, **_):
    facts = gossip.job_step, optimizer.param_groups[0]["lr"], scaler.get_scale(), state["furthest"]
    write(f"trail-{os.environ['GOSSIP_MEETING'][-1]}-{gossip.process}", *facts, fingerprint(model[0]))
    write("samples", *samples.tolist())


def overflow_on_one(gossip, model, **_):
    def spoil(gradient):
        return gradient * (torch.inf if gossip.process and gossip.job_step == 3 else 1)

    model[0].weight.register_hook(spoil)


def test_an_overflow_on_one_process_is_skipped_by_both(job):
    finish(start(job, 0, 1, steps=6, on_entry=overflow_on_one, on_step=watch))
    trail = [line.split() for line in lines(job, "trail-0-0")]
    assert lines(job, "trail-0-0") == lines(job, "trail-0-1")
    assert (float(trail[4][2]), trail[4][-1]) == (float(trail[3][2]) / 2, trail[3][-1])
    assert len({line[-1] for line in trail}) == 5


def test_a_replaced_worker_takes_the_jobs_state_on_all_its_processes_and_no_batch_is_lost(job):
    options = {"on_step": watch, "loader": {"num_workers": 1, "multiprocessing_context": "fork"}}
    survivor, victim = start(job, 0, 2, **options), start(job, 1, 2, **options)
    victim[0].takes_steps(40)
    assert (victim[0].reading().members, victim[0].reading().peers) == (2, 1)
    for each in victim:
        each.signal(signal.SIGKILL)
    replacement = start(job, 1, 2, **options)
    eventually(lambda: (job.folder / "trail-4-0").exists() and len(lines(job, "trail-4-0")) > 50)
    job.end_loops()
    finish(survivor + replacement)
    for worker in (0, 4):
        first, second = (lines(job, f"trail-{worker}-{process}") for process in range(2))
        assert first[:-2] == second[: len(first) - 2]
    assert int(first[0].split()[0]) >= 30
    assert_equal(job.saved("last-1"), job.model())
    batches = Counter(lines(job, "samples"))
    assert len(batches) > 0.9 * batches.total()
    samples = Counter(sample for batch in batches for sample in batch.split())
    assert len(samples) == scripts.SAMPLES


def test_sigterm_to_any_process_saves_and_the_job_resumes_with_another_number_of_them(job):
    first, second = start(job, 0, 1, steps=300, on_step=watch)
    first.takes_steps(5)
    second.signal(signal.SIGTERM)
    assert (first.exit_code(), second.exit_code()) == (143, 143)
    taken = len(lines(job, "trail-0-0"))
    finish(start(job, 0, 1, processes=1, steps=300, pause=0, on_step=watch))
    assert len(lines(job, "trail-2-0")) == 2 * (300 - taken)
    assert set(Counter(" ".join(lines(job, "samples")).split()).values()) == {6}


def test_sigterm_that_also_kills_the_loaders_children_still_saves(job):
    processes = start(job, 0, 1, loader={"num_workers": 1, "multiprocessing_context": "fork"})
    eventually(lambda: "INFO step" in processes[0].log.read_text())
    for each in processes:
        os.killpg(each.process.pid, signal.SIGTERM)
    assert [each.exit_code() for each in processes] == [143, 143]
    assert job.checkpoints()


def streaming():
    model = nn.Linear(1, 1)
    with Gossip(model, torch.optim.SGD(model.parameters()), steps=9) as gossip:
        for batch in gossip.batches((number for number in range(7)), None):
            write(f"seen-{gossip.process}", batch)
            gossip.step()


def test_processes_share_a_stream_and_stop_together_at_its_end(job):
    finish(start(job, 0, 1, script=streaming))
    assert [lines(job, f"seen-{process}") for process in range(2)] == [["0", "2", "4"], ["1", "3", "5"]]


def own_loop(stops=None, skips=None, seed_by=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with Gossip(model, optimizer, steps=10) as gossip:
        generator = seed_by and torch.Generator().manual_seed(getattr(gossip, seed_by))
        while not gossip.done and (gossip.process, gossip.job_step) != (stops, 4):
            if (gossip.process, gossip.job_step) != (skips, 4):
                model(torch.randn(8, 4, generator=generator)).sin().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            gossip.step()
            write(f"trail-{gossip.process}", fingerprint(model))
    scripts.save(f"last-{gossip.process}", model.state_dict())
    write("leaders", gossip.leader)


@pytest.mark.parametrize("process", [0, 1])
def test_when_one_loop_ends_early_the_workers_other_does_too(job, process):
    finish(start(job, 0, 1, script=own_loop, stops=process))
    assert job.summary()["job_step"] == 4
    assert lines(job, "trail-0")[:4] == lines(job, "trail-1")[:4]
    assert sorted(lines(job, "leaders")) == ["False", "True"]
    for each in range(2):
        assert_equal(job.saved(f"last-{each}"), job.model())


def test_a_step_that_one_process_skips_is_an_error_and_no_hang(job):
    for each in start(job, 0, 1, script=own_loop, skips=1):
        assert each.exit_code() == 1
        assert "out of step" in each.log.read_text()


def clipping(stands_in):
    """Process 1 leaves out its backward pass, as a script does after a loss that is not finite."""
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with Gossip(model, optimizer, steps=1) as gossip:
        if not gossip.process:
            model(torch.ones(4)).backward()
        elif stands_in:
            gossip.average_gradients()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        gossip.step()
        write("weights", fingerprint(model))


def test_a_backward_pass_that_one_process_skips_is_an_error_as_it_would_not_clip(job):
    for each in start(job, 0, 1, script=clipping, stands_in=False):
        assert each.exit_code() == 1
        assert "gossip.average_gradients()" in each.log.read_text()
    finish(start(job, 0, 1, script=clipping, stands_in=True))
    first, second = lines(job, "weights")
    assert first == second


@pytest.mark.parametrize(("seed_by", "warned"), [(None, False), ("rank", False), ("index", True)])
def test_processes_that_draw_the_same_batches_are_warned(job, seed_by, warned):
    finish(processes := start(job, 0, 1, script=own_loop, seed_by=seed_by))
    assert ("two processes of this worker began with the same" in processes[0].log.read_text()) == warned
