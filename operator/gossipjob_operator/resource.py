"""The names under which the API server knows a GossipJob, and the base of its typed parts."""

from typing import Any

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

GROUP = "gossipjob.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "GossipJob"
PLURAL = "gossipjobs"

NAME_LABEL = f"{GROUP}/name"
UID_LABEL = f"{GROUP}/uid"
INDEX_LABEL = f"{GROUP}/index"

WORKER_CONTAINER = "worker"

Json = dict[str, Any]


class Model(BaseModel):
    """Snake case here, camel case in the API. A field's docstring is its `kubectl explain` text."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        frozen=True,
    )
