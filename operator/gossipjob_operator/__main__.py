"""`python -m gossipjob_operator`: kopf logs in, watches and answers probes; the controller does the rest.

Only `on.event` handlers are used. kopf's timers and daemons would put a finalizer on every job, and then
no job or namespace could be deleted while the operator is down.
"""

import argparse
import asyncio
import logging
from typing import Any

import kopf
from prometheus_client import start_http_server
from yarl import URL

from gossipjob.contract import METRICS_PORT
from gossipjob_operator.client import PAGE_SIZE, Client
from gossipjob_operator.controller import SELECTORS, Controller


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m gossipjob_operator", description="Run GossipJobs.")
    parser.add_argument("--namespace", action="append", default=[], help="one to serve (default: all)")
    parser.add_argument("--poll-seconds", type=float, default=10, help="between readings of a job's progress")
    parser.add_argument("--health-host", help="where to answer probes (port 8080) and scrapes (9400)")
    return parser.parse_args()


def kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # So that it needs no right to list namespaces or CRDs.
    settings.watching.chunk_size = PAGE_SIZE
    settings.networking.connect_timeout = 10
    # Ride out five minutes of errors. After that kopf exits, rather than live on without a watch.
    settings.networking.error_backoffs = [2] * 150
    settings.queueing.idle_timeout = 0.5  # An idle handler task keeps its object's whole body in memory.
    for kind, selector in SELECTORS.items():
        if selector:
            settings.watching.label_selectors[kind.api_version, kind.plural] = selector
    return settings


def register_handlers(controller: Controller) -> None:
    @kopf.on.startup(backoff=2)  # Probes are answered only after this, so ready means that it can list.
    async def start(**_: Any) -> None:
        await controller.start()

    @kopf.on.cleanup()
    async def close(**_: Any) -> None:
        await controller.close()

    @kopf.on.probe()
    async def jobs(**_: Any) -> int:
        return controller.jobs

    async def observe(event: kopf.RawEvent, param: Any = None, **_: Any) -> None:
        controller.observe(param, event["type"], dict(event["object"]))

    for kind in SELECTORS:
        kopf.on.event(kind.api_version, kind.plural, id=kind.plural, param=kind)(observe)


async def serve(arguments: argparse.Namespace) -> None:
    register_handlers(Controller(await Client.connect(), arguments.namespace, arguments.poll_seconds))
    if host := arguments.health_host:
        start_http_server(METRICS_PORT, host)
    await kopf.operator(
        settings=kopf_settings(),
        standalone=True,
        clusterwide=not arguments.namespace,
        namespaces=arguments.namespace,
        liveness_endpoint=host and str(URL.build(scheme="http", host=host, port=8080, path="/healthz")),
    )


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("gossipjob_operator").setLevel(logging.INFO)
    asyncio.run(serve(parse_arguments()))
