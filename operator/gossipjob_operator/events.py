"""Tells the user what happened to a job, in `kubectl describe` and in the operator's log."""

import logging
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from gossipjob_operator.client import API_FAILURES, EVENTS, Client
from gossipjob_operator.job import Job
from gossipjob_operator.manifests import reference
from gossipjob_operator.report import LONGEST_MESSAGE
from gossipjob_operator.status import Note

logger = logging.getLogger(__name__)

MOST_AT_ONCE = 8  # When 500 workers crash together, the last few events and the verdict tell the story.


async def post_events(client: Client, job: Job, notes: Sequence[Note]) -> None:
    """At most once each: the status is the record, and an event is not worth a retry."""
    namespace, name = job.metadata.namespace, job.metadata.name
    for note in notes:
        logger.info("%s/%s: %s: %s", namespace, name, note.reason, note.message)
    for note in notes[-MOST_AT_ONCE:]:
        now = datetime.now(UTC).isoformat()
        event = {
            "metadata": {"namespace": namespace, "name": f"{name}.{time.time_ns():x}"},  # They list in order.
            "involvedObject": reference(job) | {"namespace": namespace},
            "type": "Warning" if note.warning else "Normal",
            "reason": note.reason,
            "message": note.message[:LONGEST_MESSAGE],
            "source": {"component": "gossipjob-operator"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            await client.create(EVENTS, event)
        except API_FAILURES as error:
            logger.warning("%s/%s: cannot post an event: %r", namespace, name, error)
            return
