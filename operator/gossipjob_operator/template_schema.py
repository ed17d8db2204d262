"""The schema of `spec.template`, so that the API server catches a typo in it as it would in a Pod.

It comes from the official client's models. Their descriptions are left out: with them the CRD would
be too large for `kubectl apply`.
"""

import re

from kubernetes import client

from gossipjob.contract import Env
from gossipjob_operator.resource import WORKER_CONTAINER, Json
from gossipjob_operator.spec import rule, rules

SCALARS = {"str": "string", "int": "integer", "bool": "boolean", "datetime": "string"}
# The models call a quantity a string, but people write `cpu: 1` and `cpu: 0.5`.
QUANTITY_FIELDS = {"limits", "requests", "overhead", "sizeLimit", "divisor"}
ANY = {"x-kubernetes-preserve-unknown-fields": True}
QUANTITY = ANY | {"pattern": r"^([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$"}
RESERVED = (Env.INDEX, Env.WORKERS, Env.PEERS, Env.LISTEN, Env.METRICS, Env.SECRET, Env.OUT, Env.RUN)


def template_schema() -> Json:
    template = _schema("V1PodTemplateSpec")
    for name, part in template["properties"].items():
        part["description"] = f"As in a Pod. See `kubectl explain pod.{name}`."
        for field, schema in part["properties"].items():
            schema["description"] = f"See `kubectl explain pod.{name}.{field}`."

    spec = template["properties"]["spec"]
    del spec["properties"]["ephemeralContainers"], spec["required"]
    spec["properties"]["restartPolicy"] |= rules(
        rule("self == 'Never'", "must be Never or left out: the operator replaces workers itself")
    )
    containers = spec["properties"]["containers"]
    containers |= {"maxItems": 16, "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}
    containers["items"]["properties"]["env"]["maxItems"] = 1024  # CEL must know how much it may scan.
    sidecar = f"self.name != '{WORKER_CONTAINER}'"
    containers["items"] |= rules(
        rule(
            f"!({sidecar}) || has(self.image)",
            f"a sidecar needs an image; to configure the container that trains, name it {WORKER_CONTAINER}",
        ),
        rule(
            f"{sidecar} || !(has(self.image) || has(self.command))",
            "set the worker's image and command in spec.image and spec.command, not in the template",
        ),
        rule(
            f"{sidecar} || !has(self.env) || !self.env.exists(e, e.name in {list(map(str, RESERVED))})",
            f"remove the variables that the operator sets: {', '.join(RESERVED)}",
        ),
    )
    return template


def _schema(type_name: str, field: str = "") -> Json:
    if inner := re.fullmatch(r"List\[(.+)\]", type_name):
        return {"type": "array", "items": _schema(inner[1], field)}
    if inner := re.fullmatch(r"Dict\[str, ?(.+)\]", type_name):
        return {"type": "object", "additionalProperties": _schema(inner[1], field)}
    if type_name == "object":  # A port: a number or a name.
        return {"x-kubernetes-int-or-string": True}
    if type_name in SCALARS:
        return dict(QUANTITY) if field in QUANTITY_FIELDS else {"type": SCALARS[type_name]}

    model = getattr(client, type_name)
    names = model.attribute_map
    if model is client.V1ObjectMeta:  # The rest of an object's metadata is not the template's to set.
        names = {"labels": "labels", "annotations": "annotations"}
    properties = {name: _schema(model.openapi_types[ours], name) for ours, name in names.items()}
    required = [
        info.serialization_alias or ours for ours, info in model.model_fields.items() if info.is_required()
    ]
    return {"type": "object", "properties": properties} | ({"required": required} if required else {})
