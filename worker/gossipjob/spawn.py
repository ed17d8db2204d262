"""`python -m gossipjob.spawn --procs N -- COMMAND...` runs a command once for each GPU of a pod.

Each process is a peer of its own, with its own index, ports and GPU. They end as one: when any fails, the
others are told to leave, and the first failure's exit code and last line become this process's.
"""

import argparse
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from subprocess import PIPE, Popen
from threading import Thread

from gossipjob.contract import Env, error_line

LEAVE_SECONDS = 120  # After one process fails, the others have this long to save and leave.
GPUS = "CUDA_VISIBLE_DEVICES"


def environment(shared: Mapping[str, str], rank: int, procs: int) -> dict[str, str]:
    """One process's part of a worker's environment. No two processes of a job get the same index."""
    own = dict(shared)
    own[Env.INDEX] = str(int(shared[Env.INDEX]) * procs + rank)
    own[Env.WORKERS] = str(int(shared[Env.WORKERS]) * procs)
    for name in (Env.LISTEN, Env.METRICS):
        host, _, port = shared[name].rpartition(":")
        own[name] = f"{host}:{int(port) + rank}"
    gpus = shared[GPUS].split(",") if shared.get(GPUS) else [str(each) for each in range(procs)]
    if len(gpus) < procs:
        raise ValueError(f"{GPUS} is {shared[GPUS]}, which is too few GPUs for {procs} processes")
    own[GPUS] = gpus[rank]
    return own


def run(command: Sequence[str], environments: Sequence[Mapping[str, str]]) -> int:
    processes: list[Popen[bytes]] = []

    def tell_all(number: int, *_: object) -> None:
        for process in processes:
            process.send_signal(number)

    signal.signal(signal.SIGTERM, tell_all)
    signal.signal(signal.SIGINT, tell_all)
    processes.extend(Popen(command, env=env, stderr=PIPE, bufsize=0) for env in environments)
    with ThreadPoolExecutor(len(processes)) as pool:
        endings = [pool.submit(_follow, rank, process) for rank, process in enumerate(processes)]
        failures = (ending.result() for ending in as_completed(endings) if ending.result()[0])
        code, last_words = next(failures, (0, ""))
        tell_all(signal.SIGTERM)
        wait(endings, timeout=LEAVE_SECONDS)
        tell_all(signal.SIGKILL)
    if code:
        print(last_words, file=sys.stderr)  # Where the operator looks: after all that the others said.
    return code


def _follow(rank: int, process: Popen[bytes]) -> tuple[int, str]:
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
    line = error_line(tail.decode(errors="replace")) or "no message"
    return (code if code >= 0 else 128 - code), f"process {rank}: {line}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gossipjob.spawn", description="Run a peer on each GPU.")
    parser.add_argument("--procs", type=int, required=True, help="how many processes")
    parser.add_argument("command", nargs="+", help="what each runs, after --")
    arguments = parser.parse_args()
    if arguments.procs < 1:
        parser.error(f"--procs must be at least 1, not {arguments.procs}")
    try:
        environments = [environment(os.environ, rank, arguments.procs) for rank in range(arguments.procs)]
        sys.exit(run(arguments.command, environments))
    except KeyError as error:
        sys.exit(f"gossipjob.spawn: set {error.args[0]}, as for any worker")
    except (OSError, ValueError) as error:
        sys.exit(f"gossipjob.spawn: {error}")


if __name__ == "__main__":
    main()
