"""torchft's Streaming DiLoCo, with its own lighthouse and its own recovery."""

import socket
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import nn
from torch.distributed import TCPStore
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torchft import Manager, ProcessGroupGloo
from torchft.checkpointing.http_transport import HTTPTransport
from torchft.coordination import LighthouseServer
from torchft.local_sgd import DiLoCo

from bench.race.methods import Method
from bench.race.worker import Worker

LIGHTHOUSE_PORT = 7500


@dataclass(frozen=True, kw_only=True)
class Diloco(Method):
    name = "diloco"

    fragments: int
    interval: int  # steps from one fragment's all-reduce to the next one's
    overlap: int  # steps taken while it is in flight
    keep: float  # how much of its own weights a worker keeps when the outer ones arrive
    outer_rate: float
    momentum: float

    def train(self, worker):
        task = worker.task
        # Fragments are equal slices of the weights. A deep model's layers would be, but a toy's are not.
        weights = parameters_to_vector(task.model.parameters()).detach()
        vector_to_parameters(weights, task.model.parameters())
        fragments = [nn.ParameterList([part]) for part in weights.chunk(self.fragments)]
        outer = [
            torch.optim.SGD(fragment.parameters(), self.outer_rate, self.momentum, nesterov=self.momentum > 0)
            for fragment in fragments
        ]

        def load(state):
            weights.copy_(state["weights"])
            task.optimizer.load_state_dict(state["inner"])

        _servers, manager = _join(worker)
        manager.register_state_dict_fn(
            "task", load, lambda: {"weights": weights, "inner": task.optimizer.state_dict()}
        )
        with DiLoCo(
            manager,
            fragments,
            task.optimizer,
            outer,
            sync_every=self.fragments * (self.interval // worker.slowness),
            fragment_sync_delay=self.overlap // worker.slowness,
            fragment_update_alpha=self.keep,
        ) as diloco:
            worker.start()
            while not worker.time_is_up:
                worker.step()
        diloco._restore_parameters()  # the outer weights are the same everywhere, with no closing average
        worker.finish()


def _join(worker: Worker) -> tuple[list[object], Manager]:
    """Returns the servers, which stop when dropped, and the manager. Worker 0 has the lighthouse."""
    address, scenario = worker.addresses[worker.index], worker.scenario
    store = TCPStore(address, 0, is_master=True, wait_for_workers=False)
    servers: list[object] = [store]
    if worker.index == 0:
        patience = 500 if scenario.kills else 5000  # the default of 5 s would idle a sixth of the run
        servers.append(
            LighthouseServer(
                f"{address}:{LIGHTHOUSE_PORT}",
                min_replicas=2,
                join_timeout_ms=2 * patience,
                quorum_tick_ms=10,
                heartbeat_timeout_ms=patience,
            )
        )

    class ByAddress(HTTPTransport):
        def address(self):
            return super().address().replace(socket.gethostname(), address, 1)

    # Long enough for a newcomer to fetch the state, which is over three all-reduces' worth.
    timeout = timedelta(seconds=2 + 5 * scenario.all_reduce_steps * worker.step_seconds)
    return servers, Manager(
        ProcessGroupGloo(timeout),
        load_state_dict=None,
        state_dict=None,
        min_replica_size=2,
        use_async_quorum=False,
        timeout=timeout,
        rank=0,
        world_size=1,
        store_addr=address,
        store_port=store.port,
        lighthouse_addr=f"http://{worker.addresses[0]}:{LIGHTHOUSE_PORT}",
        replica_id=f"worker_{worker.index}",
        hostname=address,
        checkpoint_transport=ByAddress(timeout, num_chunks=0),
        init_sync=False,
    )
