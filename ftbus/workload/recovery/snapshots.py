"""Keeps snapshots in files of shared memory, which the wrapper holds open when the rank dies.

A file is a *slot*, and holds one snapshot: a header, and then the snapshot's bytes. The header is
wiped before those are written, and set afterwards, so a killed rank leaves no torn snapshot.
"""

import errno
import mmap
import os
import shutil
import struct
import tempfile
from collections.abc import Callable

from ftbus.errors import InvalidInput
from ftbus.workload.recovery.handover import SnapshotLabel

SHARED_MEMORY = "/dev/shm"
HEADER = struct.Struct("<qqq??38x")  # the snapshot's size, which is 0 for none, and its label
# Every rank has a snapshot of the last step before any overwrites the one before it.
WHOLE_SLOTS = 2
# Replicas do not wait for that. A peer may still be a step behind, and a step has two snapshots.
REPLICA_SLOTS = 4


class Slot:
    """One file of shared memory, and the label and size of the snapshot in it."""

    def __init__(self, index: int, descriptor: int) -> None:
        self.index = index
        self.descriptor = descriptor
        self.label: SnapshotLabel | None = None
        self.size = 0
        self._memory = memoryview(b"")
        if os.fstat(descriptor).st_size:
            self._memory = memoryview(mmap.mmap(descriptor, 0))
            self.size, *label = HEADER.unpack_from(self._memory)
            self.label = SnapshotLabel(*label) if self.size else None

    @property
    def header(self) -> memoryview:
        return self._memory[: HEADER.size]

    @property
    def content(self) -> memoryview:
        return self._memory[HEADER.size : HEADER.size + self.size]

    def clear(self) -> None:
        self.label = None
        if self._memory:
            HEADER.pack_into(self._memory, 0, 0, 0, 0, False, False)

    def reserve(self, size: int) -> None:
        """Make sure of room for a snapshot. A write to a page that has none would be a SIGBUS."""
        if HEADER.size + size <= len(self._memory):
            return
        # The spare room is for the counters in a snapshot, whose digits grow.
        length = HEADER.size + size + mmap.PAGESIZE
        try:
            os.posix_fallocate(self.descriptor, 0, length)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.ENOMEM, errno.EFBIG):
                raise
            total = shutil.disk_usage(SHARED_MEMORY).total
            raise InvalidInput(
                f"too little shared memory for snapshots: each rank on this node needs about "
                f"{2 * WHOLE_SLOTS * length / 2**20:.0f} MiB of {SHARED_MEMORY}, which has "
                f"{total / 2**20:.0f} MiB in all; enlarge it (Docker: --shm-size; Kubernetes: an "
                f"emptyDir with medium Memory)"
            ) from None
        self._memory = memoryview(mmap.mmap(self.descriptor, length))

    def begin(self, size: int) -> memoryview:
        """Give up the present snapshot, and return where to write the next."""
        self.clear()
        self.reserve(size)
        self.size = size
        return self.content

    def finish(self, label: SnapshotLabel) -> None:
        HEADER.pack_into(self._memory, 0, 0, label.rank, label.step, label.whole, label.final)
        struct.pack_into("<q", self._memory, 0, self.size)
        self.label = label

    def close(self) -> None:
        self._memory = memoryview(b"")
        os.close(self.descriptor)


class SnapshotSlots:
    """The slots of one process: those for its own snapshots, and those for another rank's copies.

    A copy goes into the slot with the same index as its original. `keep` is called with the name
    and descriptor of each new file, to hand it to the wrapper.
    """

    def __init__(self, keep: Callable[[str, int], None]) -> None:
        self._keep = keep
        self._slots: dict[str, Slot] = {}

    def adopt(self, name: str, descriptor: int) -> None:
        """Take over a file that the wrapper has kept from an earlier process."""
        self._slots[name] = Slot(int(name.rpartition("-")[2]), descriptor)

    def slot(self, index: int, *, own: bool) -> Slot:
        name = f"{'own' if own else 'copy'}-{index}"
        if name not in self._slots:
            # It has no name, so it goes with the last process that holds it, however that ends.
            with tempfile.TemporaryFile(dir=SHARED_MEMORY) as file:
                self._slots[name] = Slot(index, os.dup(file.fileno()))
            self._keep(name, self._slots[name].descriptor)
        return self._slots[name]

    def labels(self) -> tuple[SnapshotLabel, ...]:
        return tuple(slot.label for slot in list(self._slots.values()) if slot.label)

    def find(self, label: SnapshotLabel) -> Slot | None:
        return next((slot for slot in list(self._slots.values()) if slot.label == label), None)

    def slot_for(self, label: SnapshotLabel, kept_step: int | None) -> Slot:
        """Return the slot for a new snapshot of this rank, which is the one least worth keeping.

        A snapshot beyond `kept_step` that is not final is replaced by the next one of its kind.
        """
        count = WHOLE_SLOTS if label.whole else REPLICA_SLOTS
        slots = [self.slot(index, own=True) for index in range(count)]

        def worth(slot: Slot) -> tuple[int, bool]:
            held = slot.label
            if held is None or held.rank != label.rank:
                return -1, False
            pending = not held.final and kept_step is not None and held.step > kept_step
            return (-2, False) if pending and not label.final else (held.step, held.final)

        return min(slots, key=worth)

    def reserve(self, size: int, *, own: bool) -> None:
        """Claim the room for every whole snapshot at once, so that a lack of it shows early."""
        for index in range(WHOLE_SLOTS):
            self.slot(index, own=own).reserve(size)

    def discard_after(self, step: int | None) -> None:
        """Forget the steps that will be done again, or all. They may not come out the same."""
        for slot in list(self._slots.values()):
            if slot.label and (step is None or slot.label.step > step):
                slot.clear()

    def close(self) -> None:
        while self._slots:
            self._slots.popitem()[1].close()
