import os
import signal
import subprocess
import sys

import pytest

from gossipjob.settings import Settings
from gossipjob.spawn import environment

SHARED = {
    "GOSSIP_INDEX": "2",
    "GOSSIP_WORKERS": "3",
    "GOSSIP_LISTEN": "[::1]:7400",
    "GOSSIP_PEERS": "[::1]:7401",
}
PRELUDE = """
import os, signal, subprocess, sys, time
rank = int(os.environ["GOSSIP_PROCESS"])
def leave(*_):
    time.sleep(0 if rank else float(os.environ.get("SAVE_SECONDS", 0)))
    os.write(2, b"saved\\n")
    os._exit(143)
signal.signal(signal.SIGTERM, leave)
os.write(1, b"up\\n")
"""


def spawn(*command, env=SHARED, spawner=("-m", "gossipjob.spawn")):
    arguments = [sys.executable, *spawner, "--procs", "2", "--", *command]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(
        arguments, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | env, text=True, **pipes
    )


def started(script, **options):
    """Both processes are past the prelude. `sys.stdin.read()` in the script waits for `communicate`."""
    process = spawn(sys.executable, "-c", PRELUDE + script, **options)
    assert [process.stdout.readline() for _ in range(2)] == ["up\n"] * 2
    return process


@pytest.mark.parametrize(("visible", "own"), [(None, "1"), ("4,6", "6"), ("", "")])
def test_each_process_has_the_workers_settings_and_a_gpu_of_its_own(visible, own):
    given = environment(SHARED | ({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}), 1, 2, "file")
    settings = Settings.read(given)
    assert (settings.index, settings.workers, settings.process, settings.rank) == (2, 3, 1, 5)
    assert given["CUDA_VISIBLE_DEVICES"] == own


def test_one_that_finishes_lets_the_other_run_on():
    process = started("sys.stdin.read(); time.sleep(rank / 2); os.write(1, b'done\\n')")
    assert process.communicate(timeout=60) == ("done\ndone\n", "")
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("failure", "code", "last_line"),
    [
        ("raise ValueError('bad batch')", 1, "process 1: ValueError: bad batch"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "process 1 died of SIGKILL"),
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
    assert (process.returncode, errors.splitlines()[-1]) == (code, last_line)
    assert "saved" not in errors


def test_one_that_leaves_gives_the_other_time_to_save():
    process = started("sys.stdin.read()\nif rank: os._exit(143)\ntime.sleep(600)")
    _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors.splitlines()[0]) == (143, "saved")


def test_no_process_outlives_a_killed_parent():
    process = started("time.sleep(600)")
    process.kill()
    process.communicate(timeout=60)  # the pipes close with the last process


def test_a_save_that_was_asked_for_takes_as_long_as_it_needs():
    hasty = ["-c", "from gossipjob import spawn; spawn.LEAVE_SECONDS = 0; spawn.main()"]
    process = started("time.sleep(600)", env=SHARED | {"SAVE_SECONDS": "2"}, spawner=hasty)
    process.send_signal(signal.SIGTERM)
    assert process.communicate(timeout=60)[1].splitlines()[:2] == ["saved", "saved"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_stop_reaches_every_process_as_sigterm(number):
    process = started("time.sleep(600)")
    process.send_signal(number)
    _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors.splitlines()[:2]) == (143, ["saved", "saved"])


@pytest.mark.parametrize(
    ("command", "env", "message"),
    [
        ("no-such-program", SHARED, "no-such-program"),
        ("true", SHARED | {"CUDA_VISIBLE_DEVICES": "0"}, "too few GPUs for 2 processes"),
    ],
)
def test_a_bad_start_is_one_line(command, env, message):
    process = spawn(command, env=env)
    (line,) = process.communicate(timeout=60)[1].splitlines()
    assert process.returncode == 1
    assert message in line
