"""Sends parts of a rank's output over the bus, for `ftbus job logs` on any host."""

import base64
import os
from dataclasses import replace
from pathlib import Path

from ftbus.client.spool import Spool
from ftbus.events.catalog.scheduling import LOG_REQUESTED, LOG_SENT, LogPart, LogRequest
from ftbus.events.event import Event
from ftbus.limits import RANKS
from ftbus_agents.node.busview import BusView
from ftbus_agents.node.ranks.launcher import attempt_folder
from ftbus_agents.node.ranks.process import log_path
from ftbus_agents.node.settings import AgentSettings

_PART_BYTES = 32 * 1024
_FRESH_S = 60.0


async def serve_logs(settings: AgentSettings, bus: BusView, spool: Spool) -> None:
    """Answer each LOG_REQUESTED, if this agent launches ranks."""

    def answer(event: Event, request: LogRequest) -> None:
        folder = attempt_folder(settings.data, event.job or "", event.attempt or "")
        part = _read_part(log_path(folder, request.rank), request.offset)
        ranks = [request.rank] if request.rank < RANKS else []
        draft = LOG_SENT.draft(part, ranks=ranks, owner=settings.run_as, cause=event.id)
        spool.publish(replace(draft, job=event.job, attempt=event.attempt))

    if settings.run_as is not None:
        await bus.serve(LOG_REQUESTED, answer, _FRESH_S)


def _read_part(path: Path, offset: int) -> LogPart:
    """Read a part of a log. A negative offset counts from the end."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            offset = max(0, size + offset) if offset < 0 else offset
            file.seek(min(offset, size))
            data = file.read(_PART_BYTES)
    except OSError as error:
        return LogPart(offset=0, size=0, error=error.strerror or "it cannot be read")
    return LogPart(offset=offset, size=size, base64=base64.b64encode(data).decode())
