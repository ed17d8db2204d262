"""Holds every page to the product: runs its snippets and local commands, made small, and follows its links.

A `python` block runs by itself, among the names of `stand_ins`. The `sh` blocks of a page run in order, in
one folder. What cannot run belongs in a `text` block.
"""

import ast
import difflib
import os
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import nullcontext, suppress
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from markdown_it import MarkdownIt
from torch import nn

import gossipjob
from gossipjob.command.job import free_ports

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
# Its blocks need downloads. They are excerpts of examples, which the frameworks' own tests run.
RUNNABLE_PAGES = [page for page in PAGES if page != "docs/frameworks.md"]
# These are for the tests of the cluster, the chart and the installation, and for the benchmarks.
ELSEWHERE = re.compile(
    r"\b(kubectl|helm|docker|kind|minikube|make|pip|apt|apt-get|git|sudo)\s|bench[/.]|(charts|tests)/"
)


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def inlines(page):
    return [child for token in tokens(page) for child in token.children or []]


def blocks(page, *languages):
    return [token for token in tokens(page) if token.type == "fence" and token.info in languages]


def commands(page):
    """Without comments, and without synopses, whose flags are in brackets."""
    text = "".join(block.content for block in blocks(page, "sh", "bash", "shell")).replace("\\\n", "")
    return [
        line for line in re.sub(r"(^|\s)#.*", "", text).splitlines() if line.strip() and "[--" not in line
    ]


def anchors(page):
    """As GitHub makes them of headings."""
    parsed = tokens(page)
    titles = (parsed[place + 1].content for place, token in enumerate(parsed) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    links = (each.attrs.get("href") or each.attrs.get("src") for each in inlines(page))
    broken = []
    for link in (link for link in links if link and "://" not in link):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


@pytest.mark.parametrize("page", PAGES)
def test_commands_name_files_targets_and_extras_that_exist(page):
    text = "\n".join(
        [*commands(page), *(each.content for each in inlines(page) if each.type == "code_inline")]
    )
    for path in re.findall(r"(?<![\w/.-])(?:examples|bench|charts|tests)/[\w/.-]*", text):
        assert (ROOT / path).exists()
    for target in re.findall(r"^make ([\w-]+)", text, re.M):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for wanted in re.findall(r"pip install .*\[([\w,]+)\]", text):
        assert set(wanted.split(",")) <= extras.keys()


def stand_ins():
    """What a reader is taken to have."""
    inputs = torch.randn(256, 4)
    labels = (inputs[:, 0] > 0).long()
    dataset = torch.utils.data.TensorDataset(inputs, labels)
    model = nn.Linear(4, 2)
    model.save_pretrained = lambda folder: (folder / "config.json").touch()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)

    def loss_fn(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    return {
        "gossipjob": gossipjob,
        "torch": torch,
        "nn": nn,
        "model": model,
        "ema": torch.optim.swa_utils.AveragedModel(model),
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1),
        "scaler": torch.amp.GradScaler("cpu"),
        "dataset": dataset,
        "loader": torch.utils.data.DataLoader(dataset, 16, shuffle=True),
        "loss_fn": loss_fn,
        "evaluate": lambda model: loss_fn(model, dataset.tensors).item(),
        "val_loss": 0.5,
        "trainer": gossipjob.Trainer(model, optimizer, loss_fn, steps=20, device="cpu"),
        "next_micro_batches": lambda: [dataset[:8], dataset[8:]],
        "tokenizer": Mock(["save_pretrained"]),
        "wandb": Mock(["init"]),
    }


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(block.content, id=f"{page}:{block.map[0] + 1}")
        for page in RUNNABLE_PAGES
        for block in blocks(page, "python")
    ],
)
def test_a_snippet_runs_and_trains_if_it_claims_to(code):
    names = stand_ins()
    model, evaluate = names["model"], names["evaluate"]
    before = evaluate(model)
    is_inside_a_job = re.search(r"(?<!\.)\bgossip\.", code) and "as gossip" not in code
    job = gossipjob.Gossip(model, names["optimizer"], steps=20) if is_inside_a_job else nullcontext()
    with job as gossip:
        exec(re.sub(r"\bsteps=[\d_]+", "steps=20", code), names | {"gossip": gossip})
    if re.search(r"optimizer\.step\(|\.fit\(|\.train_step\(", code):
        assert evaluate(model.cpu()) < before
        assert list(Path().rglob("model.safetensors"))


TRAIN_PY = """
import torch, gossipjob

model = torch.nn.Linear(2, 1)
with gossipjob.Gossip(model, torch.optim.SGD(model.parameters()), steps=9) as gossip:
    while not gossip.done:
        gossip.step()
"""


def made_small(command):
    """The same command for one worker and a few steps, with nothing beyond this machine and folder."""
    for pattern, replacement in {
        r"(--workers |GOSSIP_WORKERS=|--nproc-per-node )\d+": r"\g<1>1",
        r"(--procs-per-worker )\d+": r"\g<1>2",
        r" --chaos": "",  # a busy machine might never get a step in between two kills
        r"--steps \d+": "--steps 5",
        r"gossipjob run(?!.*--workers)": "gossipjob run --workers 1",
        r"examples\.gpt(?!.*--steps)": "examples.gpt --steps 40",
        r"[\w.-]*:7400": f"127.0.0.1:{next(free_ports())}",
        r"\b(s3|gs)://": "",
    }.items():
        command = re.sub(pattern, replacement, command)
    assert "://" not in command
    return command


def put_checkpoint(path):
    """One of `TRAIN_PY`'s job, where a command expects it."""
    model = nn.Linear(2, 1)
    job = gossipjob.Gossip(model, torch.optim.SGD(model.parameters()), steps=9, out="interrupted")
    with suppress(KeyboardInterrupt), job:
        job.step()
        raise KeyboardInterrupt
    path.parent.mkdir(parents=True)
    next(Path("interrupted/checkpoints").iterdir()).rename(path)


LOCAL = {page: [each for each in commands(page) if not ELSEWHERE.search(each)] for page in RUNNABLE_PAGES}


@pytest.mark.parametrize("page", [page for page in LOCAL if LOCAL[page]])
def test_local_commands_run_and_each_job_leaves_a_model(page):
    shutil.copytree(ROOT / "examples", "examples")
    Path("train.py").write_text(TRAIN_PY)
    Path("secret.txt").write_text("the secret")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PET_MASTER_ADDR": "127.0.0.1",  # torchrun's
        "PET_MASTER_PORT": str(next(free_ports())),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",  # on a busy machine, two threads spend their time waiting for each other
    }
    for command in map(made_small, LOCAL[page]):
        if resume := re.search(r"--resume (\S+)", command):
            put_checkpoint(Path(resume[1]))
        models = set(Path().rglob("model.safetensors"))
        result = subprocess.run(
            command, shell=True, env=environment, capture_output=True, text=True, timeout=300, check=False
        )
        assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
        if "gossipjob run" in command or "GOSSIP_OUT" in command:
            assert set(Path().rglob("model.safetensors")) > models


def test_the_diff_is_that_of_the_two_examples():
    def code(name):
        _docstring, *lines = (ROOT / "examples" / name).read_text().splitlines()
        return [line.strip() for line in lines]

    changes = list(difflib.unified_diff(code("ddp_before.py"), code("ddp_after.py"), n=0))[2:]
    [block] = blocks("docs/migrating.md", "diff")
    shown = [line[0] + line[1:].strip() for line in block.content.splitlines() if line.startswith(("+", "-"))]
    assert shown == [line for line in changes if line[1:] and not line.startswith("@@")]
    assert sum(line.startswith("+") and "import " not in line for line in shown) == 6


def test_the_messages_in_troubleshooting_are_real():
    sources = (ast.parse(file.read_text()) for file in ROOT.glob("worker/**/*.py"))
    nodes = (node for source in sources for node in ast.walk(source))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    quoted = [quote for cell in cells if "from torch" not in cell for quote in cell.split("`")[1:2]]
    assert len(quoted) > 10
    assert [quote for quote in quoted if quote not in texts] == []
