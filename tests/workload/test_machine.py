"""A rank's state machine: every pair of state and input, and invariants over random lives."""

import random
from typing import get_args

import pytest
from msgspec.structs import replace

from ftbus.events.event import Event
from ftbus.workload import machine as m
from ftbus.workload.machine import RankFacts, RankMachine, RankState
from ftbus.workload.rules import Alarm, Ending, EvacuationOrder


def event(id, seq=1):
    return Event(
        id=id, seq=seq, time=1, stored=1, space="site.test.ranks", name="X", severity="info"
    )


GUARD = RankFacts(
    now=100, size=2, observing=False, is_wrapper=False, wrapped=False, can_consult=False,
    can_checkpoint=True,
)  # fmt: skip
WRAPPER = replace(GUARD, is_wrapper=True)
FATAL = Alarm(event("fault"), "chip 0", "a fault", 75)
LESSER = Alarm(event("lesser"), "chip 1", "a lesser fault", None, redo=True)
ORDER = EvacuationOrder(event("order"), "a reset", deadline=160)
SAVED = m.Checkpointed(ORDER.event, True, "saved")
CRASH = m.ProgramExited(9, "exit status 9")
CLEAN = m.ProgramExited(0, "exit status 0")
HANG = Ending(77, "no progress")

INPUTS = {
    type(each).__name__: each
    for each in (
        FATAL, m.AlarmUnhandled(FATAL), HANG, ORDER, m.DeadlinePassed(), m.OrderChecked(True),
        SAVED, m.PeersAnswered(), m.GuardEvacuated(76, "saved"), m.Terminated("SIGTERM"), CRASH,
        m.NoCauseHeard(),
    )
}  # fmt: skip
WAY_TO = {
    "RUNNING": [],
    "CHECKPOINTING": [ORDER],
    "CHECKPOINTED": [ORDER, SAVED],
    "STOPPED": [CRASH],
    "ABORTED": [HANG],
    "EVACUATED": [ORDER, SAVED, m.PeersAnswered()],
    "FINISHED": [CLEAN],
}
ABORT = "ABORTED KillCommand PrintLine LastReport ExitRank"
ENDED = dict.fromkeys(("Alarm", "AlarmUnhandled", "Ending"), ABORT)
ENDED["GuardEvacuated"] = "EVACUATED ExitRank"
# The next state and the effects. Every pair that is left out changes no state and has no effect.
EXPECTED = {
    "RUNNING": {
        **ENDED,
        "EvacuationOrder": "CHECKPOINTING StartTimer RequestCheckpoint",
        "ProgramExited": "STOPPED StartTimer",
    },
    "CHECKPOINTING": {
        **ENDED,
        "DeadlinePassed": "CHECKPOINTING CheckOrder",
        "OrderChecked": ABORT,
        "Checkpointed": "CHECKPOINTED LastReport AwaitPeers",
        "ProgramExited": "STOPPED StartTimer",
    },
    "CHECKPOINTED": {
        **dict.fromkeys((*ENDED, "DeadlinePassed", "OrderChecked"), "ABORTED ExitRank"),
        "Terminated": "ABORTED ExitRank",
        "PeersAnswered": "EVACUATED ExitRank",
        "GuardEvacuated": "EVACUATED ExitRank",
        "ProgramExited": "FINISHED ExitRank",
    },
    "STOPPED": {
        **ENDED,
        "EvacuationOrder": "STOPPED StartTimer",
        "NoCauseHeard": "FINISHED LastReport ExitRank",
    },
}


def live(facts, *inputs):
    rank = RankMachine()
    return rank, [effect for each in inputs for effect in rank.receive(each, facts)]


def only(kind, effects):
    return [each for each in effects if isinstance(each, kind)]


def test_the_table_below_names_every_state_and_input():
    assert set(WAY_TO) == set(RankState.__members__)
    assert set(INPUTS) == {each.__name__ for each in get_args(m.RankInput)}


@pytest.mark.parametrize("state", WAY_TO)
@pytest.mark.parametrize("facts", [GUARD, WRAPPER], ids=["guard", "wrapper"])
def test_every_input_in_every_state(facts, state):
    found = {}
    for name, given in INPUTS.items():
        rank, _ = live(facts, *WAY_TO[state])
        assert rank.state.name == state
        effects = [type(each).__name__ for each in rank.receive(given, facts)]
        found[name] = " ".join([rank.state.name, *effects])
    assert found == dict.fromkeys(INPUTS, state) | EXPECTED.get(state, {})


WRAPPED = replace(GUARD, wrapped=True)
MISSED = [ORDER, m.DeadlinePassed(), m.OrderChecked(True)]
WITHDRAWN = [ORDER, m.DeadlinePassed(), m.OrderChecked(False)]


@pytest.mark.parametrize(
    ("facts", "inputs", "status", "report"),
    [
        (GUARD, [CLEAN], 0, None),
        (GUARD, [CRASH, m.NoCauseHeard()], 9, ("DEAD", None)),
        (GUARD, [CRASH, FATAL, m.NoCauseHeard()], 75, ("ABORTED", "fault")),
        (WRAPPER, [m.ProgramExited(-9, "killed")], -9, ("DEAD", None)),
        (WRAPPER, [m.Terminated("SIGTERM"), CRASH, m.NoCauseHeard()], 9, ("ABORTED", None)),
        (WRAPPER, [m.Terminated("SIGTERM"), CLEAN], 0, None),
        (WRAPPER, [ORDER, m.Terminated("SIGTERM"), CLEAN], 0, None),
        (WRAPPER, [ORDER, CLEAN, m.PeersAnswered()], 76, ("CKPTED", "order")),
        (WRAPPER, [ORDER, CRASH, m.NoCauseHeard(), m.PeersAnswered()], 76, ("CKPT_FAIL", "order")),
        (GUARD, [ORDER, CLEAN], 0, None),
        (GUARD, MISSED, 76, ("CKPT_FAIL", "order")),
        (GUARD, [*WITHDRAWN, CLEAN], 0, None),
        (replace(WRAPPER, signal_sent=False), [ORDER, CLEAN], 0, None),
        (WRAPPER, [*WITHDRAWN, CLEAN], 0, None),
        (WRAPPER, [*WITHDRAWN, CRASH, m.NoCauseHeard()], 9, ("DEAD", None)),
        (WRAPPER, [*WITHDRAWN, m.ProgramExited(76, ""), m.NoCauseHeard()], 76, ("CKPTED", "order")),
        (WRAPPER, [*WITHDRAWN, ORDER, CLEAN, m.PeersAnswered()], 76, ("CKPTED", "order")),
        (WRAPPER, [m.Terminated("SIGTERM"), HANG, CLEAN], 0, None),
        (WRAPPER, [m.Terminated("SIGTERM"), FATAL], 75, ("ABORTED", "fault")),
        (replace(WRAPPED, terminated_above=True), [HANG, CLEAN], 0, None),
        (GUARD, [*WITHDRAWN, SAVED], 76, ("CKPTED", "order")),
        (GUARD, [ORDER, SAVED, FATAL], 75, ("CKPTED", "order")),
        (WRAPPER, [ORDER, CLEAN, FATAL], 76, ("CKPTED", "order")),
        (WRAPPED, [FATAL], 75, None),
        (WRAPPED, [CRASH], 9, None),
        (WRAPPED, MISSED, 76, ("CKPT_FAIL", "order")),
    ],
)
def test_a_life_ends_with_its_status_and_its_report(facts, inputs, status, report):
    _, effects = live(facts, *inputs)
    [exited] = only(m.ExitRank, effects)
    reports = only(m.LastReport, effects)
    told = [(each.kind.name.removeprefix("FTB_MPI_PROCS_"), each.cause) for each in reports]
    assert (exited.ending.status, told) == (status, [report] if report else [])


def test_an_incident_is_put_to_the_program_once_and_a_wrapper_asks_only_about_endings():
    _, asked = live(replace(GUARD, can_consult=True), FATAL, FATAL, LESSER)
    assert only(m.ConsultProgram, asked) == [m.ConsultProgram(FATAL), m.ConsultProgram(LESSER)]
    _, asked = live(replace(WRAPPER, can_consult=True), FATAL, FATAL, LESSER)
    assert only(m.ConsultProgram, asked) == [m.ConsultProgram(FATAL)]
    assert only(m.PrintLine, asked) == [m.PrintLine("a lesser fault")]


def test_ranks_redo_once_and_in_the_logs_order_unless_they_are_alone():
    direct = replace(LESSER, event=event("lesser", seq=0))
    for size, chosen in ((2, LESSER), (1, direct)):
        _, effects = live(replace(GUARD, size=size), direct, LESSER, LESSER)
        assert only(m.RequestRedo, effects) == [m.RequestRedo(chosen.event)]


def test_a_wrapper_lets_its_guards_keep_the_deadline_first():
    rank, effects = live(replace(WRAPPER, can_consult=True, can_checkpoint=False), *MISSED)
    timers = only(m.StartTimer, effects)
    assert rank.state is RankState.RUNNING and [each.delay_s for each in timers] == [60, 1]
    assert timers[1].then.status == 76


def random_life(chance):
    """Return the facts, and each input's effects with the states before and after it."""
    flags = (chance.random() < share for share in (0.2, 0.5, 0.3, 0.5, 0.7))
    facts = RankFacts(100, chance.choice([None, 1, 2]), *flags)
    late, failed = replace(ORDER, deadline=0), replace(SAVED, saved=False)
    inputs = [*INPUTS.values(), LESSER, CLEAN, m.OrderChecked(False), late, failed]
    weights = [chance.random() ** 3 for _ in inputs]  # so that some lives are long
    rank, steps = RankMachine(), []
    for given in chance.choices(inputs, weights, k=30):
        before = rank.state
        steps.append((rank.receive(given, facts), before, rank.state))
    return facts, steps


def test_the_invariants_hold_in_random_lives():
    reached = set()
    for seed in range(2000):
        facts, steps = random_life(random.Random(seed))
        for effects, before, after in steps:
            reached.add(after)
            assert before in m.LIVE or after is before, seed
            assert len(only(m.ExitRank, effects)) == (before in m.LIVE and after not in m.LIVE), (
                seed
            )
            assert after is RankState.ABORTED or not only(m.KillCommand, effects), seed
        life = [type(each) for effects, _, _ in steps for each in effects]
        assert life.count(m.LastReport) <= 1, seed
        if m.ExitRank in life:
            assert not {m.LastReport, m.RequestCheckpoint} & set(life[life.index(m.ExitRank) :]), (
                seed
            )
        if facts.observing:
            assert after is not RankState.ABORTED, seed
            assert not {m.RequestCheckpoint, m.RequestRedo} & set(life), seed
        elif after is RankState.ABORTED and not facts.wrapped:
            assert m.LastReport in life, seed
    assert reached == set(RankState)


def test_a_wrapper_that_lets_its_agent_signal_would_do_just_what_the_agents_ending_makes_it_do():
    consented = 0
    for seed in range(2000):
        chance = random.Random(seed)
        names = ("observing", "can_consult", "recovers", "terminated_above")
        facts = replace(WRAPPER, **{name: chance.random() < 0.2 for name in names})
        earlier = chance.choices([*INPUTS.values(), LESSER, CLEAN], k=chance.randrange(3))
        earlier_facts = replace(facts, can_consult=chance.random() < 0.5)  # a guard may have left
        (rank, _), (twin, _) = live(earlier_facts, *earlier), live(earlier_facts, *earlier)
        if rank.aborts_at_once(facts):
            consented += 1
            effects = rank.receive(FATAL, facts)
            assert effects[0] == m.KillCommand() and effects == twin.receive(FATAL.ending, facts)
    assert consented > 200
