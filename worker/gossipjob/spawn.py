"""`python -m gossipjob.spawn --procs N -- COMMAND...` runs a command as the N processes of one worker.

Each has a GPU of its own. They end as one: when any fails the others are killed, and its exit code and last
line become this process's, so that whoever started the worker replaces it whole.
"""

import argparse
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from subprocess import PIPE, Popen
from threading import Thread

from gossipjob.contract import EXIT_TERMINATED, Env, error_line
from gossipjob.orphans import die_with_parent

LEAVE_SECONDS = 120  # Once one process has left on a signal of its own, the others have this long to save.
GPUS = "CUDA_VISIBLE_DEVICES"


def environment(shared: Mapping[str, str], process: int, processes: int, meeting: str) -> dict[str, str]:
    """One process's environment. An empty list of GPUs stays empty, and means CPUs."""
    gpus = shared[GPUS].split(",") if GPUS in shared else [str(each) for each in range(processes)]
    if any(gpus) and len(gpus) < processes:
        raise ValueError(f"{GPUS} is {shared[GPUS]}, which is too few GPUs for {processes} processes")
    return {
        "NCCL_SOCKET_IFNAME": "lo",  # NCCL would listen on the network, for anyone
        **shared,
        Env.PROCESS: str(process),
        Env.PROCESSES: str(processes),
        Env.MEETING: meeting,
        GPUS: gpus[process] if any(gpus) else "",
    }


def run(command: Sequence[str], environments: Sequence[Mapping[str, str]]) -> int:
    processes: list[Popen[bytes]] = []
    stopped = False

    def tell_all(number: int) -> None:
        for process in processes:
            process.send_signal(number)

    def stop(*_: object) -> None:
        nonlocal stopped
        stopped = True
        tell_all(signal.SIGTERM)  # Ctrl-C has reached them already, and a second would cut their save short

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    processes.extend(
        Popen(command, env=env, stderr=PIPE, bufsize=0, preexec_fn=die_with_parent) for env in environments
    )
    if stopped:  # before all were there to hear it
        stop()
    with ThreadPoolExecutor(len(processes)) as pool:
        endings = [pool.submit(_follow, number, process) for number, process in enumerate(processes)]
        failures = (ending.result() for ending in as_completed(endings) if ending.result()[0])
        code, last_words = next(failures, (0, ""))
        if stopped:  # whoever did that sets the deadline, as a pod's grace period does
            wait(endings)
        elif code == EXIT_TERMINATED:
            tell_all(signal.SIGTERM)
            wait(endings, timeout=LEAVE_SECONDS)
        tell_all(signal.SIGKILL)
    if code:
        print(last_words, file=sys.stderr)  # Where the operator looks: after all that the others said.
    return code


def _follow(number: int, process: Popen[bytes]) -> tuple[int, str]:
    """Pass a process's stderr on until it ends. Returns its exit code, as a shell would, and last line."""
    tail = b""

    def relay() -> None:
        nonlocal tail
        while process.stderr and (chunk := process.stderr.read(65536)):
            os.write(sys.stderr.fileno(), chunk)
            tail = (tail + chunk)[-4096:]

    relaying = Thread(target=relay, daemon=True)
    relaying.start()
    code = process.wait()
    relaying.join(timeout=1)  # A child that it left behind may hold the pipe open.
    if code < 0:
        return 128 - code, f"process {number} died of {signal.Signals(-code).name}"
    return code, f"process {number}: {error_line(tail.decode(errors='replace')) or 'no message'}"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m gossipjob.spawn", description="Run one worker as a process on each GPU."
    )
    parser.add_argument("--procs", type=int, required=True, help="how many processes")
    parser.add_argument("command", nargs="+", help="what each runs, after --")
    arguments = parser.parse_args()
    if (count := arguments.procs) < 1:
        parser.error(f"--procs must be at least 1, not {count}")
    if sys.platform != "linux":
        sys.exit("gossipjob.spawn: several processes in a worker need Linux. Use one process a worker.")
    try:
        # A file with no name: no other user can open it, and no death leaves it behind.
        meeting = f"/proc/{os.getpid()}/fd/{os.memfd_create('gossipjob-meeting')}"
        sys.exit(
            run(arguments.command, [environment(os.environ, each, count, meeting) for each in range(count)])
        )
    except (OSError, ValueError) as error:
        sys.exit(f"gossipjob.spawn: {error}")


if __name__ == "__main__":
    main()
