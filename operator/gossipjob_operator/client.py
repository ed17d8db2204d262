"""The few API calls that the operator makes, in plain JSON.

The official client supplies credentials, TLS and the connection pool. Its typed methods are not used:
they would drop the template fields that they do not know, and cost more than the rest of a pass.
"""

import json
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Self

import aiohttp
from kubernetes.aio import client, config

from gossipjob_operator.resource import API_VERSION, KIND, PLURAL, Json

CONNECTIONS = 64
PAGE_SIZE = 250
TIMEOUT_SECONDS = 40  # Longer than an admission webhook may take, so that its verdict is heard.
UNREACHABLE = (aiohttp.ClientError, TimeoutError)


@dataclass(frozen=True)
class Kind:
    name: str
    api_version: str
    plural: str

    def path(self, namespace: str | None, *rest: str) -> str:
        root = "/apis" if "/" in self.api_version else "/api"
        scope = ["namespaces", namespace] if namespace else []
        return "/".join([root, self.api_version, *scope, self.plural, *rest])


JOBS = Kind(KIND, API_VERSION, PLURAL)
PODS = Kind("Pod", "v1", "pods")
SERVICES = Kind("Service", "v1", "services")
POLICIES = Kind("NetworkPolicy", "networking.k8s.io/v1", "networkpolicies")
SECRETS = Kind("Secret", "v1", "secrets")
CLAIMS = Kind("PersistentVolumeClaim", "v1", "persistentvolumeclaims")
EVENTS = Kind("Event", "v1", "events")


class ApiError(Exception):
    """The API server answered, and said no."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


API_FAILURES = (ApiError, *UNREACHABLE)
"""What a call raises for no fault of the operator's."""


class Client:
    def __init__(self, api: client.ApiClient) -> None:
        self._api = api

    @classmethod
    async def connect(cls) -> Self:
        """As the pod's service account in a cluster, and by the kubeconfig outside one."""
        configuration = client.Configuration(connection_pool_maxsize=CONNECTIONS)
        if "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)
        else:
            await config.load_kube_config(client_configuration=configuration)
        api = client.ApiClient(configuration)
        api.user_agent = "gossipjob-operator"
        return cls(api)

    async def close(self) -> None:
        await self._api.close()

    async def get(self, path: str, **query: str) -> Json | None:
        return await self._call("GET", path, query=query, excused=(404,))

    async def pages(self, path: str, **query: str) -> AsyncIterator[Json]:
        """One consistent list, a page at a time."""
        query["limit"] = str(PAGE_SIZE)
        while page := await self._call("GET", path, query=query):
            yield page
            query["continue"] = page["metadata"].get("continue")
            if not query["continue"]:
                return

    async def create(self, kind: Kind, body: Json) -> Json | None:
        """None if the name is taken."""
        return await self._call("POST", kind.path(body["metadata"]["namespace"]), body, excused=(409,))

    async def patch(self, path: str, changes: Json) -> Json | None:
        """None if the object is gone, or is no longer at the `resourceVersion` in the changes."""
        return await self._call("PATCH", path, changes, excused=(404, 409))

    async def delete(self, path: str, uid: str) -> Json | None:
        """None if the object is gone, even if another has taken its name."""
        options = {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}
        return await self._call("DELETE", path, options, excused=(404, 409))

    async def _call(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        *,
        query: dict[str, str] | None = None,
        excused: tuple[int, ...] = (),
    ) -> Json | None:
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = await self._api.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        response = await self._api.call_api(*request, _request_timeout=TIMEOUT_SECONDS)
        data = await response.read()
        if response.status in excused:
            return None
        is_json = "json" in response.headers.get("Content-Type", "")
        answer: Json = json.loads(data) if is_json else {"message": data.decode(errors="replace")}
        if response.status >= 300:
            raise ApiError(response.status, answer.get("message") or response.reason)
        return answer
