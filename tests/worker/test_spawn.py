import os
import signal
import subprocess
import sys

import pytest

from gossipjob.spawn import environment

SHARED = {
    "GOSSIP_INDEX": "2",
    "GOSSIP_WORKERS": "3",
    "GOSSIP_LISTEN": "[::1]:7400",
    "GOSSIP_METRICS": ":9400",
}
PRELUDE = """
import os, signal, subprocess, sys, time
rank = int(os.environ["GOSSIP_INDEX"]) % 2
def leave(*_):
    os.write(2, b"saved\\n")
    os._exit(143)
signal.signal(signal.SIGTERM, leave)
os.write(1, b"up\\n")
"""


def spawn(*command, env=SHARED):
    arguments = [sys.executable, "-m", "gossipjob.spawn", "--procs", "2", "--", *command]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(
        arguments, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | env, text=True, **pipes
    )


def started(script):
    """Both processes are past the prelude. `sys.stdin.read()` in the script waits for `communicate`."""
    process = spawn(sys.executable, "-c", PRELUDE + script)
    assert [process.stdout.readline() for _ in range(2)] == ["up\n"] * 2
    return process


def test_each_process_is_a_peer_with_its_own_ports_and_gpu():
    assert environment(SHARED, 1, 4) == {
        "GOSSIP_INDEX": "9",
        "GOSSIP_WORKERS": "12",
        "GOSSIP_LISTEN": "[::1]:7401",
        "GOSSIP_METRICS": ":9401",
        "CUDA_VISIBLE_DEVICES": "1",
    }
    assert environment(SHARED | {"CUDA_VISIBLE_DEVICES": "4,6"}, 1, 2)["CUDA_VISIBLE_DEVICES"] == "6"


def test_one_that_finishes_lets_the_other_run_on():
    process = started("sys.stdin.read(); time.sleep(rank / 2); os.write(1, b'done\\n')")
    assert process.communicate(timeout=60) == ("done\ndone\n", "")
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("failure", "code", "last_line"),
    [
        ("raise ValueError('bad batch')", 1, "process 1: ValueError: bad batch"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "process 1: no message"),
        (
            "subprocess.Popen(['sleep', '4'], stdout=subprocess.DEVNULL); sys.exit(3)",
            3,
            "process 1: no message",
        ),
    ],
)
def test_one_that_fails_ends_the_other_and_has_the_last_word(failure, code, last_line):
    process = started(f"sys.stdin.read()\nif rank: {failure}\ntime.sleep(600)")
    _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors.splitlines()[-2:]) == (code, ["saved", last_line])


def test_sigterm_reaches_every_process():
    process = started("time.sleep(600)")
    process.send_signal(signal.SIGTERM)
    _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors.splitlines()[:2]) == (143, ["saved", "saved"])


@pytest.mark.parametrize(
    ("command", "env", "message"),
    [
        ("no-such-program", SHARED, "no-such-program"),
        ("true", {}, "set GOSSIP_INDEX"),
        ("true", SHARED | {"CUDA_VISIBLE_DEVICES": "0"}, "too few GPUs for 2 processes"),
    ],
)
def test_a_bad_start_is_one_line(command, env, message):
    process = spawn(command, env=env)
    (line,) = process.communicate(timeout=60)[1].splitlines()
    assert process.returncode == 1
    assert message in line
