"""A rank's life, as one state machine. The guard and `ftbus run` both drive it.

Theory of operation
-------------------

The machine does no I/O and reads no clock. Its driver (driver.py) passes each *input* to
`RankMachine.receive`, together with the current `RankFacts`, and carries out the *effects* that
come back, in order. Whatever takes time, such as a timer or a question to the bus, is an effect
whose result returns later as another input.

                 EvacuationOrder                  Checkpointed                 PeersAnswered
      RUNNING ──────────────────► CHECKPOINTING ──────────────► CHECKPOINTED ───────────────┐
         │                              │                            ▲                      ▼
         │ ProgramExited                │ ProgramExited              │                  EVACUATED
         └──────────► STOPPED ◄─────────┘                            │
                         ├───────── the exit was the command's answer to the order
                         │ NoCauseHeard
                         ▼
                      FINISHED               An Ending leads from every live state to ABORTED.

Three things can end a rank, and each has its final state.

- ABORTED: ftbus ends it. An `Alarm` tells of a hardware problem or a peer's failure. The program's
  `on_fault` may have the first word; otherwise the alarm becomes an `Ending`. A hang and a missed
  evacuation deadline become an `Ending` too. A rank that only observes prints it, and runs on.
- EVACUATED: it has answered an order to evacuate. Launchers kill the other ranks when one exits,
  and those may still be saving, so a rank that has answered waits in CHECKPOINTED for its peers.
- FINISHED: the program ended by itself. A rank often fails because a peer was ended, just ahead
  of the event that says why. So a failed rank waits for a moment in STOPPED before it calls its
  exit a crash. A rank that was told from outside to end may be saving its state, so it is left to
  finish, whatever its peers do. Only a hardware problem still ends it.

Under `ftbus run --recover`, failures first go to restart/machine.py, and this machine stays in
RUNNING. It gets the `Ending` or the `ProgramExited` only if the recovery is given up.

Whatever the order of the inputs, these hold, and tests/workload/test_machine.py checks them:

- A final state is never left, and `ExitRank` is emitted once, on entering it.
- At most one `LastReport` is emitted, and never after `ExitRank`.
- A rank that only observes is never aborted, and never asked to checkpoint or redo.

`TRANSITIONS`, at the end of this file, is the whole behaviour. The first row that fits the state
and the input is taken, and an input with no row is ignored. To add a state, name it in `RankState`
and in the sets of states whose rows it shares, and add the rows that are its own.
"""

import signal
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

from msgspec import Struct

from ftbus.events.catalog import Kind, Note, ranks
from ftbus.events.event import Event
from ftbus.workload import rules
from ftbus.workload.rules import Alarm, Ending, EvacuationOrder

# Guards keep an evacuation's deadline themselves, and know whether they have answered. So their
# wrapper acts this much later.
_GUARDS_FIRST_S = 1.0
# The statuses of a death by a signal that may be on its way to the wrapper and the peers too.
_SIGNALLED = frozenset({-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, -signal.SIGUSR1})


class RankState(Enum):
    """Where a rank is in its life. The last three are final."""

    RUNNING = "the program runs"
    CHECKPOINTING = "the program has been asked to checkpoint"
    CHECKPOINTED = "it has answered the order, well or badly, and waits for its peers"
    STOPPED = "the program has ended, and an event may yet say why"
    ABORTED = "ftbus ends it"
    EVACUATED = "it leaves after its checkpoint"
    FINISHED = "it ended by itself"


class RankFacts(Struct, frozen=True):
    """What the driver knows when it passes an input. Some of it changes while the rank runs."""

    now: float  # on the bus's clock
    size: int | None  # of the job
    observing: bool  # the rank or its agent was told to end nothing
    is_wrapper: bool  # the driver is `ftbus run`, and not the guard
    wrapped: bool  # an `ftbus run` above is this same rank, and reports for it
    can_consult: bool  # the guard has an `on_fault`, or the wrapper has guards
    can_checkpoint: bool  # there is an `on_checkpoint`, or a --checkpoint-signal
    terminated_above: bool = False  # an `ftbus run` above was told from outside to end
    signal_sent: bool = True  # a trainer has had the wrapper's checkpoint signal
    recovers: bool = False  # `ftbus run --recover`, here or above, takes the failures


# Inputs. rules.py defines three more, which it makes from events: Alarm, Ending, EvacuationOrder.


class AlarmUnhandled(Struct):
    """The program was consulted, and did not choose to run on."""

    alarm: Alarm


class DeadlinePassed(Struct):
    """The time that the open evacuation order allows is over."""


class OrderChecked(Struct):
    """The result of `CheckOrder`."""

    stands: bool


class Checkpointed(Struct):
    """The program has answered this evacuation order."""

    order: Event
    saved: bool
    reason: str


class PeersAnswered(Struct):
    """The result of `AwaitPeers`."""


class GuardEvacuated(Ending):
    """The guards inside the wrapper's command have conducted an evacuation themselves."""


class Terminated(Struct):
    """The wrapper was told from outside to end, and has passed that on to its command."""

    reason: str


class ProgramExited(Ending):
    """The command has exited, or the program has left the guarded block.

    A command's status is negative for a signal. The block's is 0 for a clean end, and otherwise 1.
    """


class NoCauseHeard(Struct):
    """No event came to explain the program's exit."""


RankInput = (
    Alarm | AlarmUnhandled | Ending | EvacuationOrder | DeadlinePassed | OrderChecked | Checkpointed
    | PeersAnswered | GuardEvacuated | Terminated | ProgramExited | NoCauseHeard
)  # fmt: skip


class RankEffect(Struct):
    """Something that the driver must do. The effects follow."""


class PrintLine(RankEffect):
    """Tell the user. Unless `always` is set, a wrapped rank leaves that to its wrapper."""

    text: str
    always: bool = False


class StartTimer(RankEffect):
    """Pass this input to the machine after a delay."""

    delay_s: float
    then: RankInput


class ConsultProgram(RankEffect):
    """Ask `on_fault` whether to run on, and pass `AlarmUnhandled` unless it says so."""

    alarm: Alarm


class Recover(RankEffect):
    """Leave an alarm to restart/machine.py, which passes an `Ending` if it cannot recover."""

    alarm: Alarm


class RequestRedo(RankEffect):
    """Have the program go back to its last good state, if it can."""

    event: Event


class RequestCheckpoint(RankEffect):
    """Have the program answer this evacuation order."""

    order: Event


class CheckOrder(RankEffect):
    """Ask the bus whether an evacuation order still stands, and pass `OrderChecked`."""

    order: Event


class AwaitPeers(RankEffect):
    """Pass `PeersAnswered` once every rank has answered this evacuation order."""

    order: Event


class KillCommand(RankEffect):
    """End the wrapper's command now. A guard must report first, so it waits for `ExitRank`."""


class LastReport(RankEffect):
    """Publish how the rank ended."""

    kind: Kind[Note]
    reason: str
    cause: str | None = None


class ExitRank(RankEffect):
    """Leave the bus and exit, once the last report is out. The final state says in which way."""

    ending: Ending


# An action yields effects. It may also yield an input, which the machine takes at once.
_Outputs = Iterator[RankEffect | RankInput]


class RankMachine:
    """One rank's state, and the little that it must remember from one input to the next."""

    def __init__(self) -> None:
        self.state = RankState.RUNNING
        self.order: Event | None = None  # the evacuation order whose deadline is still to come
        self.asked: Event | None = None  # the last order that the program was told of
        self.terminated: str | None = None  # why, if it was told from outside to end
        self._called_off = False  # the order in `asked` no longer stood at its deadline
        self._own_ending = Ending(0, "")  # the program's exit, or its answer to the order
        self._heard: set[str] = set()  # incidents, since the agent and the broker both tell of one
        self._redone: set[str] = set()
        self._has_heard_ending = False  # an alarm that ends ranks, whose repeats it now ignores

    def aborts_at_once(self, facts: RankFacts) -> bool:
        """Whether any hardware fault, as the next input, would lead straight to `KillCommand`."""
        decides_alone = not (facts.observing or facts.can_consult or facts.recovers)
        return self.state is RUNNING and decides_alone and not self._has_heard_ending

    def receive(self, given: RankInput, facts: RankFacts) -> list[RankEffect]:
        """Take the first transition that fits, and return what the driver must do."""
        self._facts = facts  # for the conditions and actions below
        effects: list[RankEffect] = []
        for states, kind, condition, target, action in TRANSITIONS:
            fits = self.state in states and type(given) is kind
            if fits and (condition is None or condition(self, given)):
                self.state = target or self.state
                for each in action(self, given) or ():
                    effects += self.receive(each, facts) if isinstance(each, RankInput) else [each]
                break
        return effects

    # Conditions.

    def _observing(self, _: object) -> bool:
        return self._facts.observing

    def _is_guard(self, _: object) -> bool:
        return not self._facts.is_wrapper

    def _is_recoverable(self, unhandled: AlarmUnhandled) -> bool:
        """A guard leaves every ending to its wrapper, which alone knows who has which rank."""
        facts, alarm = self._facts, unhandled.alarm
        return facts.recovers and (alarm.is_recoverable if facts.is_wrapper else bool(alarm.status))

    def _takes_no_order(self, _: object) -> bool:
        return self.order is not None or self._facts.observing

    def _can_checkpoint(self, order: EvacuationOrder) -> bool:
        return self._facts.can_checkpoint and order.deadline > self._facts.now

    def _exit_is_answer(self, _: object) -> bool:
        """A command answers the checkpoint signal by exiting.

        One that has outlived a withdrawn order has run on, so only status 76 is still an answer.
        """
        ran_on = self._called_off and self._own_ending.status != rules.EVACUATED
        signalled = self._facts.is_wrapper and self._facts.signal_sent and self.asked is not None
        return signalled and not (self.terminated or ran_on)

    def _left_to_finish(self, ending: Ending) -> bool:
        told_to_end = self.terminated or self._facts.terminated_above
        return bool(told_to_end) and ending.status == rules.PEER_FAILED

    # Actions on alarms and endings.

    def _assess(self, alarm: Alarm) -> _Outputs:
        facts = self._facts
        # All ranks must redo in one order: the log's. What the agent sends directly has no `seq`.
        in_order = alarm.event.seq or (facts.size or 1) == 1
        if alarm.redo and in_order and alarm.incident not in self._redone:
            self._redone.add(alarm.incident)
            if not facts.observing:
                yield RequestRedo(alarm.event)
        if alarm.incident not in self._heard:
            self._heard.add(alarm.incident)
            self._has_heard_ending |= bool(alarm.status)
            # A wrapper has nothing to ask its guards about a fault that ends nobody.
            consult = facts.can_consult and (alarm.status or not facts.is_wrapper)
            yield ConsultProgram(alarm) if consult else AlarmUnhandled(alarm)

    def _react(self, unhandled: AlarmUnhandled) -> _Outputs:
        yield unhandled.alarm.ending or PrintLine(unhandled.alarm.reason)

    def _recover(self, unhandled: AlarmUnhandled) -> _Outputs:
        if self._facts.is_wrapper and unhandled.alarm.status == rules.HARDWARE_FAULT:
            self._heard.discard(unhandled.alarm.incident)  # it may hit this rank's own chip next
        yield Recover(unhandled.alarm)

    def _only_observe(self, ending: Ending) -> _Outputs:
        yield PrintLine(f"only observing: {ending.reason}")

    def _ignore(self, _: object) -> None:
        pass

    def _abort(self, ending: Ending) -> _Outputs:
        yield KillCommand()
        evacuated = ending.status == rules.EVACUATED
        # A wrapper reports for its rank, except in an evacuation, which is conducted from here.
        if evacuated or not self._facts.wrapped:
            kind = ranks.FTB_MPI_PROCS_CKPT_FAIL if evacuated else ranks.FTB_MPI_PROCS_ABORTED
            yield PrintLine(f"ending: {ending.reason}", always=True)
            yield LastReport(kind, ending.reason, ending.cause)
        yield ExitRank(ending)

    # Actions of an evacuation.

    def _decline(self, order: EvacuationOrder) -> _Outputs:
        if self.order is None:
            yield PrintLine(f"only observing: asked to evacuate: {order.reason}")

    def _await_deadline(self, order: EvacuationOrder) -> _Outputs:
        self.order = order.event
        yield StartTimer(order.deadline - self._facts.now, DeadlinePassed())

    def _checkpoint(self, order: EvacuationOrder) -> _Outputs:
        self.asked, self._called_off = order.event, False
        yield from self._await_deadline(order)
        yield RequestCheckpoint(self.asked)

    def _check_order(self, _: DeadlinePassed) -> _Outputs:
        """A healthy job loses work only for an order that the bus confirms."""
        if self.order:
            yield OrderChecked(True) if self.state is CHECKPOINTED else CheckOrder(self.order)

    def _close_order(self, checked: OrderChecked) -> _Outputs:
        order, self.order = self.order, None
        self._called_off |= order is self.asked and not checked.stands
        if order and checked.stands:
            ending = Ending(rules.EVACUATED, "no checkpoint by the evacuation's deadline", order.id)
            has_guards = self._facts.is_wrapper and self._facts.can_consult
            yield StartTimer(_GUARDS_FIRST_S, ending) if has_guards else ending
        elif order:
            yield PrintLine("the order to evacuate no longer stands; the job runs on")

    def _answer(self, answer: Checkpointed) -> _Outputs:
        self._own_ending = Ending(rules.EVACUATED, answer.reason, answer.order.id)
        kind = ranks.FTB_MPI_PROCS_CKPTED if answer.saved else ranks.FTB_MPI_PROCS_CKPT_FAIL
        yield LastReport(kind, answer.reason, answer.order.id)
        # Once the deadline has passed, nothing would end a wait for peers that never answer.
        yield AwaitPeers(answer.order) if self.order else PeersAnswered()

    def _answer_by_exit(self, _: NoCauseHeard) -> _Outputs:
        if self.asked:
            saved = self._own_ending.status in (0, rules.EVACUATED)
            yield from self._answer(Checkpointed(self.asked, saved, self._own_ending.reason))

    def _exit_as_answered(self, _: object) -> _Outputs:
        yield ExitRank(self._own_ending)

    def _exit_as_told(self, ending: Ending) -> _Outputs:
        yield ExitRank(ending)

    # Actions on the program's own end.

    def _note_termination(self, terminated: Terminated) -> None:
        self.terminated = terminated.reason

    def _await_cause(self, exited: ProgramExited) -> _Outputs:
        facts, self._own_ending = self._facts, exited
        explicable = exited.status > 0 or exited.status in _SIGNALLED
        waits = explicable and (facts.is_wrapper or not facts.wrapped)
        delay_s = 0.02 if facts.size == 1 else 0.25
        yield StartTimer(delay_s, NoCauseHeard()) if waits else NoCauseHeard()

    def _finish(self, _: NoCauseHeard) -> _Outputs:
        if self._own_ending.status and not self._facts.wrapped:
            kind = ranks.FTB_MPI_PROCS_ABORTED if self.terminated else ranks.FTB_MPI_PROCS_DEAD
            yield LastReport(kind, self.terminated or self._own_ending.reason)
        yield ExitRank(self._own_ending)


RUNNING, CHECKPOINTING, CHECKPOINTED, STOPPED, ABORTED, EVACUATED, FINISHED = RankState
WORKING = {RUNNING, CHECKPOINTING}
UNREPORTED = {*WORKING, STOPPED}  # the last report is still to be made
LIVE = {*UNREPORTED, CHECKPOINTED}

_Method = Callable[[RankMachine, Any], Any]
_M = RankMachine
TRANSITIONS: list[tuple[set[RankState], type, _Method | None, RankState | None, _Method]] = [
    # in these states  this input     if                   leads to       and does
    (LIVE,            Alarm,           None,               None,          _M._assess),
    (WORKING,         AlarmUnhandled,  _M._is_recoverable, None,          _M._recover),
    (LIVE,            AlarmUnhandled,  None,               None,          _M._react),
    (LIVE,            Ending,          _M._observing,      None,          _M._only_observe),
    (UNREPORTED,      Ending,          _M._left_to_finish, None,          _M._ignore),
    (UNREPORTED,      Ending,          None,               ABORTED,       _M._abort),

    (LIVE,            EvacuationOrder, _M._takes_no_order, None,          _M._decline),
    (WORKING,         EvacuationOrder, _M._can_checkpoint, CHECKPOINTING, _M._checkpoint),
    (LIVE,            EvacuationOrder, None,               None,          _M._await_deadline),
    (LIVE,            DeadlinePassed,  None,               None,          _M._check_order),
    (LIVE,            OrderChecked,    None,               None,          _M._close_order),
    ({CHECKPOINTING}, Checkpointed,    None,               CHECKPOINTED,  _M._answer),
    ({CHECKPOINTED},  PeersAnswered,   None,               EVACUATED,     _M._exit_as_answered),
    (LIVE,            GuardEvacuated,  None,               EVACUATED,     _M._exit_as_told),
    # The wait for peers is cut short. A wrapper's command has exited, so its status stays 76.
    ({CHECKPOINTED},  Ending,          _M._is_guard,       ABORTED,       _M._exit_as_told),
    ({CHECKPOINTED},  Ending,          None,               ABORTED,       _M._exit_as_answered),
    ({CHECKPOINTED},  Terminated,      None,               ABORTED,       _M._exit_as_answered),
    ({CHECKPOINTED},  ProgramExited,   None,               FINISHED,      _M._exit_as_told),
    # An evacuated program still runs its `finally` blocks, and is told of faults meanwhile.
    ({EVACUATED},     Alarm,           _M._is_guard,       None,          _M._assess),
    ({EVACUATED},     AlarmUnhandled,  _M._is_guard,       None,          _M._react),

    (UNREPORTED,      Terminated,      None,               None,          _M._note_termination),
    (WORKING,         ProgramExited,   None,               STOPPED,       _M._await_cause),
    ({STOPPED},       NoCauseHeard,    _M._exit_is_answer, CHECKPOINTED,  _M._answer_by_exit),
    ({STOPPED},       NoCauseHeard,    None,               FINISHED,      _M._finish),
]  # fmt: skip
