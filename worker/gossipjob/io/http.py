"""The metrics port: Prometheus's format at /metrics, and a `Reading` at /status."""

import json
import socket
from collections.abc import Callable
from dataclasses import asdict

from prometheus_client import CollectorRegistry, MetricsHandler

from gossipjob.contract import STATUS_PATH, Env, Reading
from gossipjob.io.server import Server, listen
from gossipjob.settings import Address


def serve_http(address: Address, metrics: CollectorRegistry, read: Callable[[], Reading]) -> Server:
    class Handler(MetricsHandler):
        registry = metrics
        timeout = 10

        def do_GET(self) -> None:
            if self.path == STATUS_PATH:
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(asdict(read())).encode())
            elif self.path.partition("?")[0] == "/metrics":
                super().do_GET()
            else:
                self.send_error(404)

    def handle(connection: socket.socket) -> None:
        Handler(connection, connection.getpeername(), None)  # type: ignore[arg-type]

    server = Server(listen(address, Env.METRICS), handle)
    server.start()
    return server
