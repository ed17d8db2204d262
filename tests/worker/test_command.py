"""`gossipjob run` and the built-in job, as a user's shell runs them."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from gossipjob.command.display import Display
from gossipjob.contract import Reading
from gossipjob.examples import gpt
from tests.worker.job import eventually, listeners

RUN = [sys.executable, "-m", "gossipjob", "run", "--out", "out"]
GPT = ["-m", "gossipjob.examples.gpt"]

SCRIPT = """
import subprocess, sys, time
import torch, gossipjob

model = torch.nn.Linear(2, 1)
child = subprocess.Popen(["sleep", "600"])
with gossipjob.Gossip(model, torch.optim.SGD(model.parameters()), steps=10**7) as gossip:
    print("child", child.pid, "[bold]", sys.argv[1:], "from step", gossip.job_step)
    while not __import__("os").path.exists("stop"):
        time.sleep(0.01)
        gossip.step(loss=1.25, grad_norm=2.5)
        if "raise" in sys.argv and gossip.job_step > 5:
            raise ValueError(f"bad batch on worker {gossip.index}")
"""


def run(*arguments, command=RUN):
    return subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=300, check=False)


def history():
    with suppress(FileNotFoundError):
        return [json.loads(line) for line in Path("out/history.jsonl").read_text().split("\n")[:-1]]
    return []


def pids():
    return [row["pid"] for row in history() if "pid" in row]


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


@pytest.fixture
def start():
    """Starts the script above, and returns once its workers step."""
    Path("script.py").write_text(SCRIPT)
    commands = []

    def start(*flags, workers=2, stdout=subprocess.PIPE, wait=True):
        seen = len(history())
        command = [*RUN, f"--workers={workers}", *flags, "script.py", "--out", "its own"]
        commands.append(subprocess.Popen(command, stdout=stdout, stderr=subprocess.STDOUT, text=True))
        if wait:
            eventually(
                lambda: len({row["index"] for row in history()[seen:] if row.get("steps", 0) > 9}) == workers
            )
        return commands[-1]

    yield start
    for command in commands:
        with command:
            command.kill()


def test_the_built_in_job_trains_saves_and_ends_with_a_sample():
    result = run("--workers", "3", *GPT, "--steps", "60", "--precision", "bf16", "--half-weights")
    assert (result.returncode, result.stderr) == (0, "")
    assert "\x1b" not in result.stdout
    [(printed, sample)] = re.findall(
        r"validation loss (\S+) nats a byte\n\n(.*?)\n100%", result.stdout, re.DOTALL
    )
    assert len(sample) > 100

    model = gpt.GPT()
    model.load_state_dict(load_file("out/model.safetensors"))
    loss = gpt.evaluate(model, gpt.split(gpt.read_text(None))[1])
    assert json.loads(Path("out/summary.json").read_text())["val_loss"] == pytest.approx(loss, abs=1e-3)
    assert float(printed) == pytest.approx(loss, abs=1e-3)
    assert loss < 3.1
    [last] = re.findall(r"^100%  job_id .*, job_step 60, .*val_loss (\S+)$", result.stdout, re.M)
    assert float(last) == pytest.approx(loss, abs=1e-3)

    again = run("--workers", "2", *GPT, "--steps", "60", "--precision", "bf16", "--half-weights")
    assert_one_line(again, "already holds a finished job")


def test_the_example_loop_learns():
    assert run("--workers=2", Path(__file__).parents[2] / "examples/own_loop.py").returncode == 0
    assert json.loads(Path("out/summary.json").read_text())["accuracy"] > 0.95


def test_a_terminal_gets_a_live_table(start):
    screen, terminal = pty.openpty()
    command = start(stdout=terminal, wait=False)  # it would block on a terminal that nobody reads
    os.close(terminal)
    shown = b""
    with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as file:
        while chunk := file.read(65536):
            shown += chunk
            if b"2.5" in shown:
                Path("stop").touch()
    assert command.wait() == 0
    text = shown.decode()
    assert all(part in text for part in ("━", "ETA", "grad norm", "1.2500", "[bold] ['--out', 'its own']"))


def test_a_pipe_gets_plain_lines(capsys):
    job = {"progress": 0.5, "job_step": 50, "eta_seconds": 61, "members": 2, "peers": 1}
    own = {"steps": 9, "steps_per_second": 3, "idle_seconds": 0, "loss": 1.25, "grad_norm": None}
    Display(2).show({0: Reading(index=0, phase="stepping", overflows=0, **job, **own), 1: None})
    assert capsys.readouterr().out.splitlines() == [
        " 50%  ETA 0:01:01  loss 1.2500",
        "  worker 0, phase stepping, steps 9, steps/s 3.0, loss 1.2500, grad norm -, overflows 0, peers 1",
        "  worker 1, phase starting",
    ]


def test_workers_listen_on_loopback_only_and_the_dead_are_replaced(start):
    command = start()
    assert {host for pid in pids() for host, _ in listeners(pid)} == {"0100007F"}
    assert_one_line(run("script.py"), "another job is running")
    os.kill(pids()[0], signal.SIGKILL)
    eventually(
        lambda: (
            len(pids()) == 3
            and "from step" in Path("out/logs/worker-0.log").read_text().split("from step", 1)[1]
        )
    )
    Path("stop").touch()
    assert "worker 0 died of SIGKILL" in command.communicate()[0]
    assert command.returncode == 0


def test_ctrl_c_leaves_no_process_and_the_same_command_resumes(start):
    command = start()
    command.send_signal(signal.SIGINT)
    output = command.communicate()[0]
    assert command.returncode == 130
    assert "Traceback" not in output
    assert f"run the same command with --out {Path('out').absolute()}" in output
    children = [int(pid) for pid in re.findall(r"child (\d+)", output)]
    assert len(children) == 2
    eventually(lambda: not any(map(is_running, pids() + children)), seconds=10)

    command = start(workers=1)
    Path("stop").touch()
    assert int(re.search(r"from step (\d+)", command.communicate()[0])[1]) > 9


def test_workers_do_not_outlive_a_command_that_is_killed(start):
    command = start(workers=1)
    command.kill()
    eventually(lambda: not any(map(is_running, pids())), seconds=10)
    os.kill(int(re.search(r"child (\d+)", command.communicate()[0])[1]), signal.SIGKILL)


def test_chaos_kills_and_freezes_and_the_job_holds(start):
    command = start("--chaos", "--timeout=2", workers=3)
    eventually(lambda: {"died", "frozen", "thawed"} <= {row.get("event") for row in history()})
    Path("stop").touch()
    assert command.wait(120) == 0
    assert Path("out/model.safetensors").exists()


def test_under_nohup_a_job_outlasts_a_hang_up_and_the_reader_of_its_output(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    lines = "for _ in range(200): print('x' * 999)"  # more than a pipe holds
    hang_up = "import os, signal; os.kill(os.getppid(), signal.SIGHUP)"
    Path("script.py").write_text(f"{hang_up}\n{lines}\nprint('the end')")
    reader, writer = os.pipe()
    os.close(reader)
    command = ["nohup", *RUN, "--workers=1", "script.py"]
    result = subprocess.run(
        command, stdout=writer, stderr=subprocess.PIPE, text=True, timeout=60, check=False
    )
    os.close(writer)
    assert "the script ended" in result.stderr
    assert result.returncode == 1  # for that alone
    assert Path("out/logs/worker-0.log").read_text().endswith("the end\n")


def test_variables_stand_in_for_flags(monkeypatch):
    monkeypatch.setenv("GOSSIP_OUT", "my output")
    monkeypatch.setenv("GOSSIP_WORKERS", "1")
    Path("script.py").write_text("import os; print(os.environ['GOSSIP_WORKERS'])")
    run("script.py", command=[sys.executable, "-m", "gossipjob", "run"])
    assert Path("my output/logs/worker-0.log").read_text() == "1\n"


def test_a_progress_bar_is_one_line_and_a_warning_explains_no_exit_code():
    Path("script.py").write_text(r"import sys; print('1%\r2%\r3%', file=sys.stderr); sys.exit(3)")
    first, second = run("--workers=1", "script.py").stderr.splitlines()
    assert first == "3%"
    assert "exited with code 3" in second


def test_an_exception_is_shown_once_with_its_traceback():
    Path("script.py").write_text(SCRIPT)
    result = run("--workers", "3", "script.py", "raise")
    assert result.returncode == 1
    assert result.stderr.count("Traceback") == result.stderr.count("ValueError: bad batch") == 1
    assert 'script.py", line 13' in result.stderr
    assert not any(map(is_running, pids()))
    assert not Path("out/model.safetensors").exists()


def assert_one_line(result, complaint):
    assert result.returncode != 0
    [line] = result.stderr.splitlines()
    assert complaint in line


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--wrokers", "2", "x"], "No such option"),
        (["--workers", "0", "x"], "--workers"),
        (["--bits", "3", "quiet.py"], "one of (1, 2, 4, 8)"),
        ([], "Missing argument"),
        (["absent.py"], "there is no script absent.py"),
        (["python", "quiet.py"], "with no `python` before it"),
        (["--chaos", "--workers=1", "quiet.py"], "Raise --workers"),
        (["-m", "absent"], "No module named absent"),
        (["quiet.py"], "ended without saving a model"),
        (["fails.py"], "exited with code 7"),
        (["--workers=1", "dies.py"], "died 5 times with no progress, last of SIGKILL"),
        (["--out", "quiet.py/out", "quiet.py"], "cannot write to"),
        (["--workers=2", *GPT, "--text", "absent.txt"], "cannot read absent.txt: No such file"),
        (["--workers=2", *GPT, "--stpes", "9"], "unrecognized arguments: --stpes"),
    ],
    ids=str,
)
def test_a_mistake_gives_one_clear_line(arguments, complaint):
    Path("quiet.py").touch()
    Path("fails.py").write_text("raise SystemExit(7)")
    Path("dies.py").write_text("import os; os.kill(os.getpid(), 9)")
    assert_one_line(run(*arguments), complaint)


@pytest.mark.parametrize("variable", ["GOSSIP_LISTEN", "GOSSIP_METRICS", None])
def test_a_taken_port_gives_one_clear_line(variable, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        if variable:
            monkeypatch.setenv(variable, f"127.0.0.1:{port}")
            assert_one_line(
                run(*GPT, command=[sys.executable]), f"{port}: the port is taken. Give {variable}"
            )
        else:
            assert_one_line(run(f"--metrics-port={port}", *GPT), f"port {port} is taken")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [(b"", "is empty"), (b"x" * 649, "too short, at 649 bytes"), ("é".encode("utf-16") * 999, "UTF-16")],
    ids=["empty", "short", "utf-16"],
)
def test_a_text_that_cannot_be_used_gives_one_clear_line(text, complaint):
    Path("text").write_bytes(text)
    assert_one_line(run(*GPT, "--text", "text", command=[sys.executable]), complaint)


def test_text_is_read_alike_however_it_was_saved():
    Path("books/.git").mkdir(parents=True)
    Path("books/.git/hidden").write_text("no")
    Path("books/a.txt").write_bytes(b"\xef\xbb\xbfcaf\xc3\xa9\r\nend")
    Path("books/b.png").write_bytes(b"\x89PNG\0")
    Path("books/c.txt").write_bytes(b"caf\xe9")
    assert gpt.read_text(Path("books")) == b"caf\xc3\xa9\nend\ncaf\xe9"


def test_validation_is_on_the_last_tenth_alone():
    train, validation = gpt.split(b"a" * 585 + b"b" * 65)
    assert (train.unique().tolist(), validation.shape) == ([ord("a")], torch.Size([1, 65]))
    assert (validation == ord("b")).all()


def test_a_worker_of_several_processes_is_replaced_whole_when_one_dies(start, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = start("--procs-per-worker=2", workers=1)
    (worker,) = pids()
    processes = [int(each) for each in Path(f"/proc/{worker}/task/{worker}/children").read_text().split()]
    os.kill(processes[1], signal.SIGKILL)
    eventually(lambda: len(pids()) == 2)
    assert not any(map(is_running, [worker, *processes]))
    Path("stop").touch()
    output = command.communicate(timeout=120)[0]
    assert command.returncode == 0, output
    assert "worker 0 died of SIGKILL" in output
    assert json.loads(Path("out/summary.json").read_text())["workers"] == 1


def test_more_processes_than_gpus_are_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert_one_line(run("--procs-per-worker=2", *GPT), "needs a GPU for each and there are 1")
