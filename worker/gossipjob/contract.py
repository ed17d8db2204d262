"""What a worker and whoever starts it agree on: its environment, ports, exit codes and status.

The operator and the `gossipjob` command import this module, so it needs only the standard library.
"""

import re
from dataclasses import dataclass
from enum import StrEnum

GOSSIP_PORT = 7400
METRICS_PORT = 9400
STATUS_PATH = "/status"
"""On the metrics port, a `Reading` as JSON."""

EXIT_TERMINATED = 143
"""The worker left on SIGTERM. Exit 0 means that the final model is durable; all else is a crash."""

MODEL = "model.safetensors"
"""In the output, the final weights. The job is finished once it is there."""

SUMMARY = "summary.json"
"""In the output, facts of the finished job and what its script reported."""

BIT_WIDTHS = (1, 2, 4, 8)
MAX_WORKERS = 1024
MAX_PEERS = 3
"""The most edges that a worker keeps, whatever the job's size."""


def error_line(log: str) -> str:
    """Why a worker crashed, from the end of its log: the last line, unless advice follows the exception."""
    lines = [line.strip() for line in log.strip().splitlines()[-8:]] or [""]
    errors = [line for line in lines if re.search(r"^gossipjob: |(^|: )[\w.]*(Error|Exception): ", line)]
    return (errors or lines)[-1]


class Env(StrEnum):
    """A worker's environment variables."""

    INDEX = "GOSSIP_INDEX"
    WORKERS = "GOSSIP_WORKERS"
    PEERS = "GOSSIP_PEERS"
    LISTEN = "GOSSIP_LISTEN"
    METRICS = "GOSSIP_METRICS"
    SECRET = "GOSSIP_SECRET"
    OUT = "GOSSIP_OUT"
    RUN = "GOSSIP_RUN"
    RESUME = "GOSSIP_RESUME"
    RULE = "GOSSIP_RULE"
    FANOUT = "GOSSIP_FANOUT"
    BITS = "GOSSIP_BITS"
    BOOST = "GOSSIP_BOOST"
    TIMEOUT = "GOSSIP_TIMEOUT"
    CHECKPOINT_SECONDS = "GOSSIP_CHECKPOINT_SECONDS"
    # `gossipjob.spawn` sets these for the processes of one worker.
    PROCESS = "GOSSIP_PROCESS"
    PROCESSES = "GOSSIP_PROCESSES"
    MEETING = "GOSSIP_MEETING"


class Rule(StrEnum):
    """How peers mix their weights."""

    PAIR = "pair"
    PUSH_SUM = "push-sum"


class Phase(StrEnum):
    """Where a worker is in its life."""

    JOINING = "joining"  # looking for the job's state, at its start or after it diverged
    STEPPING = "stepping"
    WAITING = "waiting"  # its loop has ended; the job has not
    FINISHED = "finished"  # it holds the final model, which is durable
    LEAVING = "leaving"  # it got SIGTERM
    GONE = "gone"


@dataclass(frozen=True, kw_only=True)
class Reading:
    """One worker's view of itself and of the job. A value that is unknown or not finite is None."""

    index: int
    phase: str
    progress: float  # the job's, from 0 to 1
    job_step: int
    eta_seconds: float | None
    members: int  # live workers that it knows of, itself included
    peers: int  # edges that are up
    steps: int  # this worker's own
    steps_per_second: float | None
    idle_seconds: float  # since its last step or change of phase
    loss: float | None
    grad_norm: float | None
    overflows: int
