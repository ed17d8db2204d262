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
from bench.race.scenarios import WORKERS
from bench.race.worker import Worker

LIGHTHOUSE_PORT = 7500


@dataclass(frozen=True, kw_only=True)
class Diloco(Method):
    name = "diloco"

    fragments: int
    interval: int  # steps from one fragment's all-reduce to the next one's
    overlap: int  # steps taken while it is in flight
    keep: float = 0.5  # how much of its own weights a worker keeps when the outer ones arrive
    outer_rate: float = 1
    momentum: float = 0.5
    ends_with_own: bool = False  # a worker's own weights beat the outer ones if those are very old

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
        _servers, manager = _join(worker)
        with DiLoCo(
            manager,
            fragments,
            task.optimizer,
            outer,
            sync_every=self.fragments * (self.interval // worker.slowness),
            fragment_sync_delay=self.overlap // worker.slowness,
            fragment_update_alpha=self.keep,
        ) as diloco:
            take_outer_weights = diloco._restore_parameters
            # All stand still while a newcomer fetches the state, so it fetches only the outer part.
            manager.register_state_dict_fn("own", lambda _: take_outer_weights(), dict)
            while worker.attempt == 0 and manager.num_participants() < WORKERS:
                manager.start_quorum()  # connects the group, which no method does on the clock
            worker.start()
            while worker.index > 0 or not worker.time_is_up:  # the others must not leave worker 0 waiting
                worker.step()
        if not self.ends_with_own:
            take_outer_weights()  # all hold these, so they need no closing average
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

    # Long enough for a newcomer to fetch the state, which takes less than two all-reduces.
    timeout = timedelta(seconds=1.5 + 3 * scenario.all_reduce_steps * worker.step_seconds)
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
