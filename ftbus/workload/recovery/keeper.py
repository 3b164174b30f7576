"""Keeps a rank's state restorable from step to step, and restores it in a new process group.

Theory of operation
-------------------

*Whole snapshots* work for any program. At each step's end, a rank copies all its state into shared
memory, and sends that to its buddy while the next step runs. A barrier before each snapshot shows
that the last one is everywhere, so two slots suffice, and a job goes back at most one step.

*Replicas* need no such copy. They are used when one `job.ddp` covers every optimizer. Parameters
and moments are then the same in all ranks, and are intact except from the optimizer's step to the
step's end. The rank that has got furthest sends them to the others. Only the rank's own state
(state.py), which is small, goes into snapshots.

A replica cannot go back, though. If a rank dies in its update, its peers reach a step that it never
did, and its own state at that step is in no snapshot. So it also takes one just before it gives its
last gradient, without which no peer can update. By then it has drawn its random numbers, read its
batch and updated batch norm. What changes later, such as a schedule, is the same in all ranks. So
`merge_records` takes that from the donor, and the rest from the rank's own snapshot.

The training function starts from its first line after each failure, and may change the restored
state on its way to the step. A scheduler's constructor sets the learning rate, and the code between
the loops of finished epochs runs again. `undo_repeated_changes` puts the rank's own state back.
"""

import contextlib
import pickle
import secrets
import socket
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from ftbus.errors import InvalidInput
from ftbus.workload.recovery import handover, packing, state
from ftbus.workload.recovery.buddies import BuddyLinks
from ftbus.workload.recovery.devices.device import Device
from ftbus.workload.recovery.handover import Assignment, Offer, SnapshotLabel
from ftbus.workload.recovery.packing import Buffer
from ftbus.workload.recovery.snapshots import Slot, SnapshotSlots
from ftbus.workload.recovery.state import OptimizerPart, StatePart

Record = Mapping[str, Buffer]
Parts = Mapping[str, StatePart]

# In a record: each part that changed after the last gradient, with a checksum of it from before.
_CHANGED_LATE = "changed late"


class StateKeeper:
    """The program's state for the length of `job.recover`, and how far it has got.

    `parts` outlive a failure. What the training function builds, and gives to `restore_rest`, is
    forgotten with each group.
    """

    _device: Device  # these two are set by `restore`
    _rank: int

    def __init__(self, parts: Parts, snapshots: SnapshotSlots, say: Callable[[str], None]) -> None:
        self.step: int | None = None  # the last that can be restored
        self.has_trained = False  # the state may no longer be what the program's set-up made
        self._lasting = parts
        self._snapshots = snapshots
        self._say = say
        self._replicated = False
        self._updating = False  # from an optimizer's step to the step's end, under replicas
        self._updated = False  # an optimizer has stepped in this step
        self._buddy_is_near = False
        self._parts: dict[str, StatePart] = {}
        self._record: Record = {}  # the restored step's, until the program has reached it
        self._checksums: dict[str, int] = {}  # of each part's own state, as it was restored
        self._checked_optimizers: set[int] = set()  # by their ids
        self._early: Record | None = None  # the snapshot at this step's last gradient
        self._collectives: int | None = None  # how many the group had seen when the update began
        self._links: BuddyLinks | None = None
        self._hooks = contextlib.ExitStack()

    @property
    def intact_step(self) -> int | None:
        return None if self._updating else self.step

    @property
    def replica_step(self) -> int | None:
        return self.intact_step if self._replicated else None

    # Joining a group.

    def restore(self, device: Device, store: Any, store_host: str, node: str | None) -> int | None:
        """Get the lasting parts to the step that the group goes on from, and return it if any."""
        self._device, self._rank = device, dist.get_rank()
        assignment = self._get_assignment(store, store_host, node or socket.gethostname())
        assert self._links
        # First, so that no snapshot of a step that is done again can be mixed with a new one.
        self._snapshots.discard_after(step := assignment.step)
        for label, address in assignment.returns:
            self._links.send_back(self._slot(label), address)
        if assignment.awaited:
            self._links.wait_for(assignment.awaited)
        if assignment.buddy:
            self._links.connect_to_buddy(assignment.buddy)
        self._buddy_is_near = assignment.buddy_is_near
        for part in self._lasting.values():
            for parameter in part.parameters():
                parameter.grad = None
        if step is None:
            self.step, self._record, self._updating = None, {}, False
            return None
        slot = self._snapshots.find(SnapshotLabel(self._rank, step, whole=True))
        self._replicated, self.has_trained = slot is None, True
        slot = slot or self._hand_replica_over(assignment, step)
        if not assignment.buddy_has_copy:
            self._links.copy_to_buddy(slot)
        self.step, self._record = step, packing.read_record(slot.content)
        self._restore_parts(self._lasting)
        return step

    def _get_assignment(self, store: Any, store_host: str, node: str) -> Assignment:
        rank, size, wait = self._rank, dist.get_world_size(), self._device.wait_on_host
        secret = wait(lambda: store.compare_set("secret", "", secrets.token_hex(16)))
        self._links = BuddyLinks(self._snapshots, rank, store_host, secret)
        self._device.check()  # or an interrupt may have come too early to see the links
        offer = Offer(node, self._links.address, self._snapshots.labels(), self.replica_step)

        def exchange() -> bytes:
            store.set(f"offer/{rank}", msgspec.msgpack.encode(offer))
            if rank == 0:
                made = store.multi_get([f"offer/{each}" for each in range(size)])
                offers = [msgspec.msgpack.decode(each, type=Offer) for each in made]
                assignments = list(map(msgspec.msgpack.encode, handover.assign(offers)))
                store.multi_set([f"assignment/{each}" for each in range(size)], assignments)
            return bytes(store.get(f"assignment/{rank}"))

        return msgspec.msgpack.decode(wait(exchange), type=Assignment)

    def _hand_replica_over(self, assignment: Assignment, step: int) -> Slot:
        """Give or take the replica, and return the slot with this rank's own state at `step`."""
        own = self._own_slot(step)
        replica = {name: part for name, part in self._lasting.items() if part.has_replica}
        if assignment.donor is None:
            assert own
            if assignment.recipients:
                states = {name: part.whole() for name, part in replica.items()}
                _send_state((states, bytes(own.content)), assignment.recipients, self._device)
            return own
        # Nothing is loaded until all has come, so a rank that is one step behind can still give.
        states, donated = _receive_state(assignment.donor, self._device)
        if not (own and own.label and own.label.final):
            record = packing.read_record(own.content) if own else None
            merged, inexact = merge_records(record, packing.read_record(memoryview(donated)))
            if inexact:
                self._say(
                    f"this rank's {', '.join(inexact)} at step {step} could not be restored "
                    f"exactly, so the result may differ from that of an undisturbed run"
                )
            own = self._write(SnapshotLabel(self._rank, step, whole=False), merged)
        self._device.begin_update()
        self._updating = True
        for name, part in replica.items():
            part.load_whole(states.pop(name))
        self._device.end_update()
        self.step, self._updating = step, False
        return own

    def restore_rest(self, parts: Parts) -> None:
        """Load the parts that the training function has built."""
        self._parts = {**self._lasting, **parts}
        state.leave_parameters_to_zero(self._parts.values())
        self._restore_parts(parts)

    def _restore_parts(self, parts: Parts) -> None:
        self._load(parts)
        self._checksums |= {
            n: part.checksum_own() for n, part in parts.items() if n in self._record
        }

    def undo_repeated_changes(self) -> None:
        """Load again the parts that the training function has changed since they were restored."""
        checksums, self._checksums = self._checksums, {}
        changed = (
            n for n, checksum in checksums.items() if self._parts[n].checksum_own() != checksum
        )
        self._load({name: self._parts[name] for name in changed})

    def restore_generators(self) -> None:
        """End the restoring. These come last, since even a loader's new iterator draws on them."""
        if self._record:
            self._load(state.global_generators(self._device.generators()))
            self._record, self._early = {}, None

    def begin_steps(self, step: int, ddps: list[Any]) -> None:
        """Make sure that `step` can be restored. The training function's set-up is over."""
        self._parts |= state.global_generators(self._device.generators())
        self._early = None
        if self.step is None:
            self._replicated = self._is_replicated(ddps)
            self._take_first_snapshot(step)
        self._updated, self.has_trained = False, True
        for part in self._parts.values():
            if isinstance(part, OptimizerPart):
                hook = part.subject.register_step_pre_hook(lambda *_: self._begin_update())
                self._hooks.callback(hook.remove)
        if self._rank == 0:
            self._hooks.callback(register_optimizer_step_post_hook(self._warn_if_unnamed).remove)

    def _warn_if_unnamed(self, optimizer: Any, *_: object) -> None:
        """Say so at the first step, since a replacement would train on from its set-up's values."""
        if id(optimizer) not in self._checked_optimizers:
            self._checked_optimizers.add(id(optimizer))
            if unnamed := state.find_unnamed(optimizer, self._parts.values()):
                self._say(f"{unnamed} is not in `state`, so a recovery would lose it")

    def _is_replicated(self, ddps: list[Any]) -> bool:
        """With a second DDP, one model's update may come before the other's collective."""
        parts = self._parts
        if len(ddps) != 1 or ddps[0].process_group.size() != dist.get_world_size():
            return False
        built_anew = any(parts[name].has_replica for name in parts.keys() - self._lasting.keys())
        if built_anew or any(part.is_sharded for part in parts.values()):
            return False
        optimizers = [part for part in parts.values() if isinstance(part, OptimizerPart)]
        trained = {id(each) for part in optimizers for each in part.parameters()}
        ignored = ddps[0].parameters_to_ignore
        summed = {id(it) for name, it in ddps[0].module.named_parameters() if name not in ignored}
        return bool(trained) and trained <= summed

    def _take_first_snapshot(self, step: int) -> None:
        if self._buddy_is_near and self._rank == 0 and not self._replicated:
            self._say("snapshots have their copies on the same node, and would be lost with it")
        dist.barrier()  # or a buddy that is still in `restore` would discard its copy as stale
        self._take_snapshot(step)
        self.flush()
        self.step = step

    def _load(self, parts: Parts) -> None:
        device = self._device.tensor_device
        meshes = () if self._replicated else state.meshes_of(parts.values())
        for name, part in parts.items():
            if name in self._record and self._replicated:
                part.thaw_own(self._record[name], device)
            elif name in self._record:
                part.load_whole(packing.thaw(self._record[name], device, meshes))

    # A step.

    def before_last_sum(self, step: int) -> None:
        """Put the rank's own state in safety, before its peers can finish `step` without it."""
        if self._replicated and self._parts:
            self._early = self._own_record()
            self._publish(SnapshotLabel(self._rank, step, whole=False, final=False), self._early)

    def _begin_update(self) -> None:
        self._updated = True
        if self._replicated and not self._updating:
            self._device.begin_update()
            self._updating, self._collectives = True, self._device.count_collectives()

    def end_step(self, step: int) -> None:
        """Make `step` the one that a recovery goes on from."""
        assert self._links
        if not self._updated and self._has_gradients():
            return  # they are being accumulated over several steps, and are in no snapshot
        if self._updating:
            self._device.end_update()
            if self._collectives != self._device.count_collectives():
                self._say(
                    "a collective follows the optimizer's step, so a failure between the two "
                    "goes back to the checkpoint; move it before that step, or into the next"
                )
        if not self._replicated:
            self.flush()
        self._take_snapshot(step)
        self.step, self._updating, self._updated = step, False, False

    def flush(self) -> None:
        """Wait until every rank has come this far, and its buddy has its last snapshot."""
        assert self._links
        self._links.flush()
        dist.barrier()

    def _has_gradients(self) -> bool:
        optimizers = (part for part in self._parts.values() if isinstance(part, OptimizerPart))
        return any(each.grad is not None for part in optimizers for each in part.parameters())

    def _take_snapshot(self, step: int) -> None:
        label = SnapshotLabel(self._rank, step, whole=not self._replicated)
        if label.whole:
            self._publish(label, self._read(self._parts, lambda it: packing.pack(it.whole())))
            return
        record, early, self._early = self._own_record(), self._early, None
        if record != early:
            early = early or {}
            late = {n: zlib.crc32(early.get(n, b"")) for n in record if record[n] != early.get(n)}
            self._publish(label, {**record, _CHANGED_LATE: pickle.dumps(late)})

    def _own_record(self) -> dict[str, Buffer]:
        return self._read(self._parts, lambda part: part.freeze_own())

    def _read(self, parts: Parts, read: Callable[[StatePart], Any]) -> dict[str, Any]:
        record = {}
        for name, part in parts.items():
            try:
                record[name] = read(part)
            except (pickle.PicklingError, AttributeError, TypeError, ValueError) as error:
                raise InvalidInput(f"cannot copy {name}, a {part.title}: {error}") from error
        return record

    def _publish(self, label: SnapshotLabel, record: Mapping[str, Any]) -> None:
        assert self._links
        slot = self._write(label, record)
        # A buddy that has gone is no reason to drop a step. The next collective will tell.
        with contextlib.suppress(OSError):
            self._links.copy_to_buddy(slot)

    def _write(self, label: SnapshotLabel, record: Mapping[str, Any]) -> Slot:
        slot = self._snapshots.slot_for(label, self.step)

        def begin(size: int) -> memoryview:
            if label.whole:
                self._snapshots.reserve(size, own=True)
            return slot.begin(size)

        packing.write_record(record, begin)
        slot.finish(label)
        return slot

    def _slot(self, label: SnapshotLabel) -> Slot:
        slot = self._snapshots.find(label)
        assert slot, label
        return slot

    def _own_slot(self, step: int) -> Slot | None:
        labels = (SnapshotLabel(self._rank, step, False, final) for final in (True, False))
        return next(filter(None, map(self._snapshots.find, labels)), None)

    # Leaving a group.

    def interrupt(self) -> None:
        if links := self._links:
            links.interrupt()

    def leave(self) -> None:
        """Forget the group, and what the training function has built."""
        self._hooks.close()
        self._parts, self._record, self._checksums, self._early = {}, {}, {}, None
        links, self._links = self._links, None
        if links:
            links.close()
            links.check_refusal()

    def roll_back(self) -> None:
        """Undo the step that was interrupted, for a checkpoint. The replica must be intact."""
        assert self.step is not None
        own = self._own_slot(self.step)
        assert own
        self._record = packing.read_record(own.content)
        self._load({**self._lasting, **state.global_generators(self._device.generators())})


def merge_records(early: Record | None, donated: Record) -> tuple[dict[str, Buffer], list[str]]:
    """Return a rank's own state at a step's end, and the names of the parts that are guesses.

    `early` is its snapshot from that step's last gradient, and `donated` is a donor's from the end.
    """
    late = pickle.loads(donated.get(_CHANGED_LATE, pickle.dumps({})))
    names = [name for name in donated if name != _CHANGED_LATE]
    if early is None:
        # With a donor's generators, two ranks would draw the same numbers from now on.
        taken = (name for name in names if not name.startswith(state.GENERATOR))
        return {name: bytes(donated[name]) for name in taken}, names
    shared = {name: was for name, was in late.items() if zlib.crc32(early.get(name, b"")) == was}
    merged: dict[str, Buffer] = {name: bytes(part) for name, part in early.items()}
    merged |= {name: bytes(donated[name]) for name in shared}
    return merged | {_CHANGED_LATE: pickle.dumps(shared)}, sorted(late.keys() - shared.keys())


def _send_state(value: object, recipients: list[int], device: Device) -> None:
    packed = packing.pack(value)
    tensors = [each.to(device.tensor_device) for each in packed.tensors]
    for rank in recipients:
        dist.send_object_list([packed.outline, list(map(len, tensors))], rank)
        for work in [dist.isend(each, rank) for each in tensors]:
            work.wait()


def _receive_state(donor: int, device: Device) -> Any:
    header: list[Any] = [None, None]
    dist.recv_object_list(header, donor)
    outline, sizes = header
    tensors = [torch.empty(size, dtype=torch.uint8, device=device.tensor_device) for size in sizes]
    for work in [dist.irecv(each, donor) for each in tensors]:
        work.wait()
    arrived = iter(tensors)
    return packing.unpack(outline, lambda _, target: next(arrived).to(target), device.tensor_device)
