"""Keeps each order on disk, and gives it back to the scheduler if the broker's store is lost.

After a restore or a wipe, the nodes alone know which attempts run, and which have ended since the
backup. The scheduler's side of this is `scheduler/builtin/adoption.py`.
"""

import asyncio
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ftbus import Event, InvalidInput, Subscription, Watch, quote
from ftbus.client.spool import Spool
from ftbus.events.catalog import scheduling
from ftbus.events.catalog.npu import NPU_INVENTORY
from ftbus.events.catalog.scheduling import JOB_FINISHED, JOB_SUBMITTED, RankOrder
from ftbus_agents.fleet.reading import over_gaps
from ftbus_agents.node.busview import BusView
from ftbus_agents.node.conditions import OwnConditions

log = logging.getLogger(__name__)

_FILE = "order.json"


class SavedOrder(BaseModel):
    """An attempt's order on this node. It lies beside the ranks' logs, and is removed with them."""

    job: str
    attempt: str
    owner: str | None
    order: RankOrder
    ordered_at: float
    log: str | None  # the last log that had the order; only that log can close it
    closed: bool = False

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f"{_FILE}.partial"
        # The command's variables may be secrets.
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(self.model_dump_json().encode())
        partial.replace(folder / _FILE)


def load_order(folder: Path) -> SavedOrder | None:
    try:
        return SavedOrder.model_validate_json((folder / _FILE).read_bytes())
    except FileNotFoundError:
        return None  # a released agent started these ranks, or none were started
    except (OSError, ValidationError) as error:
        log.warning("ignoring the order in %s: %s", folder, error)
        return None


@dataclass(eq=False)
class OrderSync:
    """Publishes the saved orders once in each log. The node's inventory names the last such log."""

    folder: Path
    bus: BusView
    spool: Spool
    conditions: OwnConditions
    # Gets each order that is still open here, with whether its job is known to have finished.
    # Returns the order as it stands now, and whether any of its ranks run.
    resume: Callable[[SavedOrder, bool], tuple[SavedOrder, bool]]
    on_synced: Callable[[str], None]  # gets that log's id, for the inventory

    def __post_init__(self) -> None:
        self._changed = asyncio.Event()
        held = filter(None, map(NPU_INVENTORY.read, self.conditions.of(NPU_INVENTORY)))
        self._synced_log = next((each.synced_log for each in held), None)

    def bus_changed(self) -> None:
        self._changed.set()

    async def run(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            log_id = self.bus.log_id
            if log_id and self.bus.watch.current and log_id != self._synced_log:
                await self._sync(log_id)

    async def _sync(self, log_id: str) -> None:
        saved = await asyncio.to_thread(self._load_all)
        wanted = [*_worth_telling(saved, await self._open_jobs())] if saved else []
        is_over = [not each.closed and await self._has_finished(each) for each in wanted]
        if self.bus.log_id != log_id:
            return  # the change of log has asked for another round
        for each, over in zip(wanted, is_over, strict=True):
            now, running = (each, False) if each.closed else self.resume(each, over)
            if not over:
                self._publish(now, running)
        self._synced_log = log_id
        self.on_synced(log_id)

    def _publish(self, saved: SavedOrder, running: bool) -> None:
        draft = scheduling.ORDER_REMEMBERED.draft(
            scheduling.RememberedOrder(order=saved.order, running=running),
            job=saved.job,
            attempt=saved.attempt,
            owner=saved.owner,
            condition=f"remembered/{saved.job}/{saved.attempt}",
        )
        try:
            self.spool.publish(draft)  # the scheduler closes it, so it is none of `OwnConditions`
        except InvalidInput as error:  # an order at the size limit is a little too large now
            log.error("cannot give back the order of %s: %s", saved.job, error)

    def _load_all(self) -> list[SavedOrder]:
        found = (load_order(path.parent) for path in self.folder.glob(f"*/{_FILE}"))
        return sorted(filter(None, found), key=lambda each: each.ordered_at)

    async def _open_jobs(self) -> list[Event]:
        wanted = f"name={JOB_SUBMITTED.name}|{scheduling.CONTAINERS_REQUESTED.name}"
        async with Watch(self.bus.connection, wanted) as watch:
            await watch.changes()
            return list(watch.open.values())

    async def _has_finished(self, saved: SavedOrder) -> bool:
        """Whether the log has the end of the order's job, which this node then missed."""
        if (copy := saved.order.job) is None:
            return False
        wanted = f"name={JOB_FINISHED.name},job={quote(saved.job)}"
        async with Subscription(self.bus.connection, wanted, "first", None, False) as events:
            ends = [event async for event in over_gaps(events) if event.job == saved.job]
        return any(
            (event.attempt or "").startswith(f"{copy.origin.seq}-")
            and event.stored.timestamp() >= copy.origin.time
            for event in ends
        )


def _worth_telling(saved: Iterable[SavedOrder], open_jobs: list[Event]) -> Iterator[SavedOrder]:
    """Yield the orders that were never closed, and the closed ones that the store is behind on.

    Those are the last attempt here of each job that it has as unfinished, and each grant that it
    has a request for. A busy node has thousands of others.
    """
    origins = {
        scheduling.origin_of(event, submission).id
        for event in open_jobs
        if (submission := JOB_SUBMITTED.read(event))
    }
    requests = {(event.job, event.attempt) for event in open_jobs}
    last: dict[str, SavedOrder] = {}
    for each in saved:
        if not each.closed or (each.job, each.attempt) in requests:
            yield each
        elif each.order.job and each.order.job.origin.id in origins:
            last[each.order.job.origin.id] = each
    yield from last.values()
