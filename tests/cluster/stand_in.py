"""A worker without torch, for tests of the operator: it serves /status and does as it is told.

Its argument is an order to carry out at once. More come as GET /ORDER.
"""

import dataclasses
import json
import os
import signal
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

from gossipjob.contract import EXIT_TERMINATED, STATUS_PATH, Env, Phase, Reading

state = {"step": 0, "stalled_at": None}


def reading():
    stalled_at = state["stalled_at"]
    return Reading(
        index=int(os.environ[Env.INDEX]),
        phase=Phase.STEPPING,
        progress=state["step"] / 1000,
        job_step=state["step"],
        eta_seconds=90.0,
        members=1,
        peers=0,
        steps=state["step"],
        steps_per_second=1.0,
        idle_seconds=time.monotonic() - stalled_at if stalled_at else 0.0,
        loss=2.5,
        grad_norm=None,
        overflows=0,
    )


def obey(order):
    match order.split("/"):
        case ["step", step]:
            state["step"] = int(step)
        case ["stall"]:
            state["stalled_at"] = time.monotonic()
        case ["freeze"]:
            os.kill(os.getpid(), signal.SIGSTOP)
        case ["hoard"]:
            state["hoard"] = b"x" * 2**29
        case ["exit", code]:
            print("Traceback (most recent call last):\nValueError: told to exit", file=sys.stderr, flush=True)
            os._exit(int(code))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.dumps(dataclasses.asdict(reading())).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
        if self.path != STATUS_PATH:
            threading.Timer(0.1, obey, [self.path[1:]]).start()

    def log_message(self, *_):
        pass


signal.signal(signal.SIGTERM, lambda *_: os._exit(EXIT_TERMINATED))
os.write(1, f"{json.dumps(dict(os.environ))}\n".encode())  # One write: other processes share the log.
obey(sys.argv[1])
if int(os.environ.get(Env.PROCESS, 0)):
    threading.Event().wait()  # only a worker's first process serves
HTTPServer(("", int(os.environ[Env.METRICS].rpartition(":")[2])), Handler).serve_forever()
