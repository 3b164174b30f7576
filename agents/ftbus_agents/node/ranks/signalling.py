"""Sends SIGTERM to the wrapped commands that a fault hits, before their wrappers hear of it.

Otherwise each wrapper and then its reaper must wake, while the command still works on a bad chip.
The agent does only what that wrapper would do a moment later:

- The wrapper has asked for it when it was bound, and its consent (`ftbus/workload/consent.py`)
  shows that a fault would end its command at once.
- The wrapper's own rules say so of this event.
- Each process below the reaper belongs to the wrapper's user.

In any doubt it signals nothing, and the wrapper acts as it does under an agent that cannot do
this. The grace period, SIGKILL, the last report and the exit status are always the wrapper's.
"""

import contextlib
import itertools
import os
import re
import signal
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ftbus.events.event import Event, Role
from ftbus.linux import pidfd_open, pidfd_send_signal
from ftbus.wire import events as wire
from ftbus.wire.messages import SignalRequest
from ftbus.workload import processes, rules
from ftbus.workload.consent import use_consent
from ftbus.workload.identity import Identity
from ftbus_agents.node.localclient import LocalClient
from ftbus_agents.node.ranks.boundrank import BoundRank

# The kernel lists children by thread. Past this many for one event, which take a few milliseconds,
# the wrappers are quicker, since they work side by side.
_MOST_THREADS = 512
_MOST_PROCESSES = 64  # of one command, since each takes one of the agent's files
_STATUS = re.compile(
    rb"\nPPid:\s(\d+)\n.*?\nUid:\s(\d+)\s\d+\s(\d+)\s.*?\nThreads:\s(\d+)", re.DOTALL
)
_PIDS = re.compile(rb"\nNSpid:(.*)")


class _AskingWrapper(NamedTuple):
    """A wrapper that has asked the agent to signal first, with the pids that the agent sees."""

    pid: int
    uid: int
    consent: int  # its descriptor
    reaper: processes.ProcessInfo
    witness: int  # the reaper's child that is no part of the command
    identity: Identity
    asked_at: float  # on the monotonic clock. The rank began earlier, so it obeys no less.


class _LeftToWrapper(Exception):
    """The agent cannot signal all of a command's processes, so it signals none."""


class CommandSignaller:
    """Holds the wrappers that have asked, by their clients, until an event ends their ranks."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now  # the bus's clock
        self._wrappers: dict[LocalClient, _AskingWrapper] = {}
        self._threads_left = 0  # for the present event

    def rank_bound(self, client: LocalClient, rank: BoundRank, asked: SignalRequest | None) -> None:
        self.client_left(client)
        if not asked or asked.rules != rules.VERSION or rank.observe or rank.recovers:
            return
        uid = client.peer.uid
        assert uid is not None
        identity = Identity(rank.job, rank.attempt, scheduled=asked.scheduled, launch=rank.launch)
        with contextlib.suppress(OSError, _LeftToWrapper):
            depth = len(_pids_by_namespace(rank.pid))
            reaper = _find_child(rank.pid, asked.reaper, depth)
            witness = _find_child(reaper.pid, asked.witness, depth).pid
            self._wrappers[client] = _AskingWrapper(
                rank.pid, uid, asked.consent, reaper, witness, identity, time.monotonic()
            )

    def client_left(self, client: LocalClient) -> None:
        self._wrappers.pop(client, None)

    def signal_for_stored(self, body: bytes, clients: list[LocalClient]) -> None:
        """As `signal_for`, with an encoded event from the broker."""
        if not self._wrappers.keys().isdisjoint(clients):
            self.signal_for(wire.decode(body), clients)

    def signal_for(self, event: Event, clients: Iterable[LocalClient]) -> list[LocalClient]:
        """Signal the commands that an event ends, and return their wrappers' clients.

        The clients are about to be sent that event. As in the reaper, all processes are listed
        before any is signalled, so that none which a handler starts is among them.
        """
        asking = [each for each in dict.fromkeys(clients) if each in self._wrappers]
        if not (asking and (ending := rules.ending_for(event))):
            return []
        self._threads_left = _MOST_THREADS
        trees: dict[LocalClient, list[int]] = {}
        with contextlib.ExitStack() as opened:
            for client in asking:
                wrapper = self._take_if_ended(client, event, ending)
                with contextlib.suppress(OSError, _LeftToWrapper):
                    tree = self._open_tree(wrapper, opened) if wrapper else []
                    if wrapper and use_consent(wrapper.pid, wrapper.consent, wrapper.uid, ending):
                        trees[client] = tree
            for pidfd in itertools.chain(*trees.values()):
                with contextlib.suppress(OSError):
                    pidfd_send_signal(pidfd, signal.SIGTERM)
                    pidfd_send_signal(pidfd, signal.SIGCONT)
        return list(trees)

    def _take_if_ended(
        self, client: LocalClient, event: Event, ending: rules.Ending
    ) -> _AskingWrapper | None:
        """Return the client's wrapper, if that would end its command at once for this event."""
        wrapper = self._wrappers[client]
        identity, began = wrapper.identity, self._now() - (time.monotonic() - wrapper.asked_at)
        if not rules.obeys(identity, event, (client.user, Role.LOCAL), began):
            return None
        del self._wrappers[client]  # even if this event is left to it, no later one may overtake
        return wrapper if rules.ends_without_inquiry(identity, event, ending, began) else None

    def _open_tree(self, wrapper: _AskingWrapper, opened: contextlib.ExitStack) -> list[int]:
        """Return a pidfd for each of a command's processes. One that ends meanwhile raises."""
        reaper = processes.look_up(wrapper.reaper.pid, wrapper.reaper.started)
        if reaper is None or reaper.parent != wrapper.pid:
            raise _LeftToWrapper
        # A suspended job's chips may be another's, and nobody would kill a command that ran on.
        if (process := processes.look_up(wrapper.pid)) is None or process.stopped:
            raise _LeftToWrapper
        pidfds: list[int] = []
        parents = [(reaper.pid, 1)]
        for parent, threads in parents:
            for pid in _children(parent, threads):
                if pid == wrapper.witness:
                    continue
                pidfds.append(pidfd := pidfd_open(pid))
                opened.callback(os.close, pidfd)
                parents.append((pid, _checked_threads(pid, parent, wrapper.uid)))
                pidfd_send_signal(pidfd, 0)  # it is still there, so /proc has spoken of this one
                self._threads_left -= parents[-1][1]
                if self._threads_left < 0 or len(pidfds) > _MOST_PROCESSES:
                    raise _LeftToWrapper
        return pidfds


def _checked_threads(pid: int, parent: int, uid: int) -> int:
    """Count the threads of a process, if it is that parent's child and that user may signal it."""
    if status := _STATUS.search(processes.read(f"/proc/{pid}/status")):
        its_parent, real_uid, saved_uid, threads = map(int, status.groups())
        if its_parent == parent and uid in (real_uid, saved_uid):  # as in kill(2)
            return threads
    raise _LeftToWrapper


def _children(pid: int, threads: int = 1) -> list[int]:
    """As `processes.children`, but it raises OSError if any may be missing."""
    makers = [pid] if threads == 1 else processes.threads_of(pid)
    return [child for thread in makers for child in processes.children_of_thread(pid, thread)]


def _find_child(parent: int, pid_inside: int, depth: int) -> processes.ProcessInfo:
    """Return the child that has this pid in the pid namespace of that depth, where ours is 1."""
    for child in _children(parent)[:_MOST_PROCESSES]:
        is_it = _pids_by_namespace(child)[depth - 1 : depth] == [pid_inside]
        if is_it and (found := processes.look_up(child)):
            return found
    raise _LeftToWrapper


def _pids_by_namespace(pid: int) -> list[int]:
    found = _PIDS.search(processes.read(f"/proc/{pid}/status"))
    return list(map(int, found[1].split())) if found else []
