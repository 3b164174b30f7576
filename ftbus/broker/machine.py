"""The state machine. The same entries in the same order give the same state, on any broker.

So nothing here reads a clock, draws a random number or does I/O.
"""

from collections.abc import Iterable
from typing import assert_never

from msgspec.structs import replace

from ftbus import limits
from ftbus.access import BROKER, UNTRUSTED, Principal, role_of
from ftbus.broker import records
from ftbus.broker import state as rows
from ftbus.broker.records import CheckedEvent, LogEntry, RefusedEvent
from ftbus.broker.state import AgentLocation, Cursor, CursorHolder, State, StoredEvent
from ftbus.errors import Conflict, InvalidInput, LeaseLost, NotPermitted, Rejected, rejection
from ftbus.events.catalog.bus import CLIENT_BACK, CLIENT_LOST, SUBSCRIBER_DELETED, Deletion, Silence
from ftbus.events.catalog.kind import BUS_SPACE, Note
from ftbus.events.catalog.resets import RESET_CLOSED, RESET_ORDERED
from ftbus.events.event import ConditionKey, Draft, Role
from ftbus.events.raw import RawEvent, to_event
from ftbus.health import is_inferred
from ftbus.wire import events as wire
from ftbus.wire.messages import AddKeysReply, LeaseReply, Receipt, Receipts

# A resend after this long would be stored twice. An agent's spool can be away for longer.
PRODUCER_IDLE_S = 86400
AGENT_PRODUCER_IDLE_S = 30 * 86400
CURSOR_IDLE_S = 90 * 86400
_EXPIRY_PERIOD_S = 3600
_LOST_CONDITION = "lost"

# What applying a record gives. For a claim, it is the cursor as it was, or None if it is taken.
Answer = Receipts | LeaseReply | AddKeysReply | Cursor | None
# A new event, and the one that held its condition open before.
Appended = tuple[StoredEvent, StoredEvent | None]


class StateMachine:
    """Applies log entries to the state, and collects the events that they append to the log."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.appended: list[Appended] = []  # whoever saves the state takes these

    def apply(self, entry: LogEntry) -> Answer:
        """Return the answer for the client that asked, or raise Rejected with nothing changed."""
        header = self.state.header
        # The log's clock never runs backwards, so that history can be searched by time.
        before, header.clock = header.clock, max(header.clock, entry.at)
        if before // _EXPIRY_PERIOD_S != header.clock // _EXPIRY_PERIOD_S and before:
            self._expire_idle(before)
        match record := entry.record:
            case records.Publish():
                return self._publish(record)
            case records.TakeLease():
                return self._take_lease(record)
            case records.ReleaseLease():
                self._release_lease(record)
            case records.ClaimCursor():
                return self._claim_cursor(record)
            case records.MoveCursor():
                self._move_cursor(record)
            case records.ReleaseCursor():
                self._release_cursor(record)
            case records.DeleteCursor():
                self._delete_cursor(record)
            case records.AgentHeard():
                self._agent_heard(record)
            case records.AgentSilent():
                self._agent_silent(record)
            case records.BrokerGone():
                self._broker_gone(record)
            case records.AddKeys():
                return self._add_keys(record)
            case records.RevokeKeys():
                self._revoke_keys(record)
            case records.Begin():
                self._begin(record, entry.broker)
            case records.Configure():
                header.retention_age_s = record.retention.age_s
                header.retention_bytes = record.retention.size_bytes
            case records.GrowQuotas():
                header.quotas_grow = True
            case records.Trim():
                header.trimmed = max(header.trimmed, min(record.seq, header.head))
            case _:
                assert_never(record)
        return None

    def _publish(self, batch: records.Publish) -> Receipts:
        """Store the batch's new events. Those that were sent before get their old receipts."""
        now = self.state.header.clock
        producer = self.state.producers.get(batch.producer) or rows.Producer(batch.floor, now)
        # A floor above `next` means that an earlier log acknowledged the numbers between.
        producer.next = max(producer.next, batch.floor)
        producer.used = now
        self.state.producers[batch.producer] = producer
        oldest_needed = max(batch.floor, producer.next - limits.WINDOW_EVENTS)
        receipts = [each for each in producer.receipts if each.end > oldest_needed]
        producer.receipts = receipts
        if batch.number > producer.next:
            return Receipts(receipts=[], next=producer.next)
        fresh = batch.items[producer.next - batch.number :]
        receipts += self._store_events(fresh, producer.next, batch.author)
        producer.next += len(fresh)
        answered = [each for each in receipts if each.end > batch.number]
        return Receipts(receipts=answered, next=producer.next)

    def _store_events(
        self, items: Iterable[CheckedEvent | RefusedEvent], first: int, author: Principal
    ) -> list[Receipt]:
        """Return the receipts: one for each refusal, and one for each run with the same owner."""
        receipts: list[Receipt] = []
        for number, item, events in _runs(items, first):
            try:
                if isinstance(item, RefusedEvent):
                    raise rejection(item.code, item.reason)
                owner = self._check_against_state(item, author)
            except Rejected as error:
                for refused in range(number, number + (len(events) or 1)):
                    receipts.append(Receipt(refused, code=error.code, reason=str(error)))
                continue
            self._append(events, author, owner)
            if not receipts or receipts[-1].code or receipts[-1].owner != owner:
                receipts.append(Receipt(number, 0, events[0].seq, events[0].stored, owner))
            receipts[-1].count += len(events)
        return receipts

    def _check_against_state(self, item: CheckedEvent, author: Principal) -> str | None:
        """Check the event's lease, condition and job, and return the owner of that job."""
        event = item.event
        if item.lease is not None:
            name, fence = item.lease
            lease = self.state.leases.get((author.scope, name))
            if lease is None or lease.fence != fence or lease.expires <= self.state.header.clock:
                raise LeaseLost(f"the lease {name!r} has run out, or passed to another holder")
        if event.condition is not None and (key := event.key):
            self._check_condition(key, item, author)
        if event.job is None:
            return None
        if event.owner and author.role is Role.AGENT and self._is_wrongly_inferred(event):
            event.job, event.ranks = None, ()
            return None
        owner = self.state.conditions.owner_of(event.job)
        if author.role not in UNTRUSTED:
            return event.owner or owner
        if author.role is Role.LOCAL:
            if owner not in (None, author.user):
                raise NotPermitted(f"the job {event.job!r} belongs to another user")
            return author.user
        return owner

    def _is_wrongly_inferred(self, event: RawEvent) -> bool:
        """Whether an agent has read a job's name from a process that must not use that name.

        Only the broker knows the jobs of all nodes. It also keeps the name of a guarded job out of
        such an event, since an older wrapper would obey it. The fault itself is stored regardless.
        """
        allowed = self.state.conditions.may_infer(event.job or "", event.owner or "")
        return not allowed and is_inferred(to_event(event))

    def _check_condition(self, key: ConditionKey, item: CheckedEvent, author: Principal) -> None:
        """Check that the author may change the condition, expects it rightly, and has quota."""
        current = self.state.conditions.get(key)
        if current and not author.may_change(current.stored.event, current.opener):
            raise NotPermitted(f"{author} may not change {key.condition!r}: another opened it")
        if item.expect not in (None, current.stored.event.seq if current else 0):
            now = f"is held open by event {current.stored.event.seq}" if current else "is not open"
            raise Conflict(f"the condition {key.condition!r} {now}")
        if author.role in UNTRUSTED and not item.event.closes:
            conditions = self.state.conditions
            count = conditions.opened_by[author.scope] + (current is None)
            size = conditions.bytes_of[author.scope] + len(wire.write(item.event))
            size -= len(current.stored.data) if current else 0
            nodes = conditions.count_nodes(author.scope) if self.state.header.quotas_grow else 0
            most = limits.CONDITIONS_PER_USER + nodes * limits.CONDITIONS_PER_USER_NODE
            room = limits.CONDITION_BYTES_PER_USER + nodes * limits.CONDITION_BYTES_PER_USER_NODE
            if count > most or size > room:
                raise InvalidInput(
                    f"{author} may keep {most:,} conditions open, of "
                    f"{room // 2**20} MiB in all; close some"
                )

    def _append(self, events: Iterable[RawEvent], author: Principal, owner: str | None) -> None:
        """Give each event the next seq, and open, replace or close its condition."""
        header, appended, write = self.state.header, self.appended, wire.write
        seq, now, user, role = header.head, header.clock, author.user, author.role.value
        for event in events:
            event.seq = seq = seq + 1
            event.stored, event.user, event.role, event.owner = now, user, role, owner
            stored = StoredEvent(event, write(event))
            previous = None if event.condition is None else self._change_condition(stored, author)
            appended.append((stored, previous))
        header.head = seq

    def _change_condition(self, stored: StoredEvent, author: Principal) -> StoredEvent | None:
        """Return the event that held the condition open until now."""
        event, key = stored.event, stored.event.key
        assert key is not None
        previous = self.state.conditions.pop(key, None)
        if not event.closes:
            opener = previous.opener if previous else author.scope
            # A view of the stored bytes, or the payload would be in memory twice.
            event.payload = wire.read(stored.data).payload
            self.state.conditions[key] = rows.StoredCondition(stored, opener)
        return previous.stored if previous else None

    def _publish_own(self, draft: Draft) -> None:
        """Append an event of the broker's. Its id comes from the log, so all brokers agree."""
        header = self.state.header
        event_id = f"{header.log}-{header.head + 1:x}"
        event, _ = wire.from_caller(draft, event_id, "broker", header.clock)
        self._append([event], BROKER, None)

    def _take_lease(self, request: records.TakeLease) -> LeaseReply:
        header, lease = self.state.header, self.state.leases.get(request.key)
        if lease is None:
            _check_quota(self.state.leases, request.scope, limits.LEASES_PER_USER, "leases")
        if lease is not None and lease.expires <= header.clock:
            lease = None
        if request.fence is not None and (lease is None or lease.fence != request.fence):
            raise LeaseLost(f"the lease {request.name!r} has run out")
        if lease is not None and lease.holder != request.holder:
            return LeaseReply(free_in=lease.expires - header.clock)
        if lease is None:
            # Taken from the clock, so that fencing numbers rise across a restore too.
            header.last_fence = max(header.last_fence + 1, int(header.clock * 1000))
        fence = lease.fence if lease else header.last_fence
        expires = header.clock + request.ttl_s
        self.state.leases[request.key] = rows.HeldLease(request.holder, fence, expires)
        return LeaseReply(fence)

    def _release_lease(self, request: records.ReleaseLease) -> None:
        lease = self.state.leases.get(request.key)
        if lease is not None and lease.fence == request.fence:
            del self.state.leases[request.key]

    def _claim_cursor(self, claim: records.ClaimCursor) -> Cursor | None:
        cursors, now = self.state.cursors, self.state.header.clock
        if (cursor := cursors.get(claim.key)) is None:
            _check_quota(cursors, claim.scope, limits.DURABLES_PER_USER, "durable subscribers")
            cursor = Cursor(claim.start, claim.filter, now)
        if cursor.holder not in (None, claim.holder) and not _has_moved(cursor, claim):
            return None
        cursors[claim.key] = Cursor(cursor.seq, claim.filter, now, claim.broker, claim.holder)
        return cursor

    def _move_cursor(self, move: records.MoveCursor) -> None:
        header = self.state.header
        if cursor := self.state.cursors.get(move.key):
            seq = max(cursor.seq, min(move.seq, header.head))
            self.state.cursors[move.key] = replace(cursor, seq=seq, used=header.clock)

    def _release_cursor(self, release: records.ReleaseCursor) -> None:
        cursor = self.state.cursors.get(release.key)
        if cursor and (cursor.broker, cursor.holder) == (release.broker, release.holder):
            self._free_cursor(release.key)

    def _delete_cursor(self, delete: records.DeleteCursor) -> None:
        cursor = self.state.cursors.get(delete.key)
        if cursor is None:
            raise InvalidInput(f"there is no durable subscriber named {delete.name!r}")
        if cursor.holder is not None:
            raise Conflict(f"{delete.name!r} is reading now; stop it first")
        del self.state.cursors[delete.key]
        if role_of(delete.scope) != Role.LOCAL:  # local users are not shown one another's names
            deleted = Deletion(name=delete.name, scope=delete.scope, by=delete.by)
            self._publish_own(SUBSCRIBER_DELETED.draft(deleted))

    def _free_cursor(self, key: tuple[str, str]) -> None:
        cursors, now = self.state.cursors, self.state.header.clock
        cursors[key] = replace(cursors[key], broker=None, holder=None, used=now)

    def _agent_heard(self, heard: records.AgentHeard) -> None:
        self.state.agents[heard.node] = AgentLocation(heard.broker)
        if lost := self.state.conditions.get(ConditionKey(BUS_SPACE, heard.node, _LOST_CONDITION)):
            self._publish_own(CLIENT_BACK.closing(to_event(lost.stored.event), Note()))

    def _agent_silent(self, silent: records.AgentSilent) -> None:
        # An agent that has moved to another broker is that broker's to judge.
        if self.state.agents.get(silent.node) == AgentLocation(silent.broker):
            del self.state.agents[silent.node]
            silence = Silence(silent_s=round(silent.silent_s, 1))
            self._publish_own(
                CLIENT_LOST.draft(silence, node=silent.node, condition=_LOST_CONDITION)
            )

    def _broker_gone(self, gone: records.BrokerGone) -> None:
        for key, cursor in list(self.state.cursors.items()):
            if cursor.broker == gone.broker:
                self._free_cursor(key)
        for node, agent in list(self.state.agents.items()):
            if agent.broker == gone.broker != gone.heir:
                self.state.agents[node] = AgentLocation(gone.heir)

    def _add_keys(self, request: records.AddKeys) -> AddKeysReply:
        """Admit the keys, or none of them. Adding the very same key again changes nothing."""
        known = self.state.valid_keys()
        for key in request.keys:
            same = self.state.keys.get(key.public_key) or known.get(key.name)
            if same and same.revoked:
                raise Conflict(
                    f"the key in the file of {key.holder!r} was revoked; delete that file"
                )
            if same and replace(same, created=key.created, created_by=key.created_by) != key:
                name = same.holder
                raise Conflict(f"there is already a different key named {name!r}; revoke it first")
            known[key.name] = key
        new = [key for key in request.keys if key.public_key not in self.state.keys]
        for key in new:
            self.state.keys[key.public_key] = replace(key, created=self.state.header.clock)
        return AddKeysReply(len(new))

    def _revoke_keys(self, request: records.RevokeKeys) -> None:
        known = self.state.valid_keys()
        if unknown := [name for name in request.names if name not in known]:
            raise InvalidInput(f"there is no key named {unknown[0]!r}; nothing was revoked")
        for name in request.names:
            self.state.keys[known[name].public_key] = replace(known[name], revoked=True)

    def _begin(self, begin: records.Begin, broker: str) -> None:
        header = self.state.header
        if header.log:
            return
        header.log, header.began_after = begin.log, header.head
        header.restored_at = header.clock if header.head else None
        if not header.secret_key:
            header.public_key, header.secret_key = begin.public_key, begin.secret_key
        # What follows matters after a restore: the world has moved on since the backup.
        self.state.leases.clear()
        for node in self.state.agents:
            self.state.agents[node] = AgentLocation(broker)
        for key, cursor in list(self.state.cursors.items()):
            self.state.cursors[key] = replace(cursor, broker=None, holder=None, log_changed=True)
        conditions = (each.stored.event for each in self.state.conditions.values())
        orders = [event for event in conditions if RESET_ORDERED.matches(event)]
        for order in sorted(orders, key=lambda event: event.seq):
            note = Note(reason="the store was restored")
            self._publish_own(RESET_CLOSED.closing(to_event(order), note))

    def _expire_idle(self, now: float) -> None:
        """Forget the producers, cursors and leases that have long been unused.

        `now` is the time of the entry before, so that a long outage alone expires nothing.
        """
        for name, producer in list(self.state.producers.items()):
            idle_s = AGENT_PRODUCER_IDLE_S if role_of(name) == Role.AGENT else PRODUCER_IDLE_S
            if now - producer.used > idle_s:
                del self.state.producers[name]
        for key, cursor in list(self.state.cursors.items()):
            if cursor.holder is None and now - cursor.used > CURSOR_IDLE_S:
                del self.state.cursors[key]
        for key, lease in list(self.state.leases.items()):
            if lease.expires < now:
                del self.state.leases[key]


def _runs(
    items: Iterable[CheckedEvent | RefusedEvent], first: int
) -> list[tuple[int, CheckedEvent | RefusedEvent, list[RawEvent]]]:
    """Cut a batch into runs that one check decides. Each has its number, first item and events.

    A plain event has no lease, condition or owner, so it changes nothing that is checked. One that
    follows another about the same job therefore joins its run. Any other item is a run by itself.
    """
    runs: list[tuple[int, CheckedEvent | RefusedEvent, list[RawEvent]]] = []
    events: list[RawEvent] = []
    plain_job: str | bool | None = False
    for number, item in enumerate(items, first):
        if isinstance(item, RefusedEvent):
            runs.append((number, item, []))
            plain_job = False
            continue
        event = item.event
        is_plain = event.condition is None and event.owner is None and item.lease is None
        if not is_plain or event.job != plain_job:
            runs.append((number, item, events := []))
            plain_job = is_plain and event.job
        events.append(event)
    return runs


def _check_quota(keys: Iterable[tuple[str, str]], scope: str, most: int, what: str) -> None:
    if sum(each == scope for each, _ in keys) >= most:
        raise InvalidInput(f"there are already {most} {what}")


def _has_moved(cursor: Cursor, claim: records.ClaimCursor) -> bool:
    """Whether the claim is the holder's own, from a later session on another broker."""
    if cursor.holder is None or cursor.broker == claim.broker:
        return False
    old, new = CursorHolder.parse(cursor.holder), CursorHolder.parse(claim.holder)
    return new.instance == old.instance and new.stream_id > old.stream_id
