"""The pure parts: which rules are in force, what the engine makes of symptoms, and the pacing."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ftbus.events.catalog.node import Impact, NodeFault
from ftbus_agents.host.engine import TRACKS_PER_SOURCE, Release, RuleEngine
from ftbus_agents.host.pacing import OPEN_PER_SOURCE, FaultPacer
from ftbus_agents.host.rules import HealthRule, RuleBook, read_builtin_rules
from ftbus_agents.host.scan import replay
from ftbus_agents.host.source import HostReport
from tests.host.toy import ENDED, HOLDS, OCCURRED, symptom, toy_source

BUILTIN = read_builtin_rules(toy_source().rules_file)


def book(*site, **more):
    return RuleBook(BUILTIN, [HealthRule(**each) for each in site], **more)


class Node:
    """An engine that is saved and loaded before each step, as if its agent kept restarting."""

    def __init__(self, *site):
        self.rules = book(*site)
        self._engine = RuleEngine(self.rules)

    @property
    def engine(self):
        self._engine = RuleEngine(self.rules, json.loads(json.dumps(self._engine.save())))
        return self._engine

    def see(self, now, *symptoms, source="toy", **report):
        self.engine.observe(source, HostReport(symptoms, **report), now)
        return self.open()

    def open(self):
        return {
            code.removeprefix("toy/"): f.impact for (code, _), f in self.engine.faults().items()
        }


IO = symptom("io", OCCURRED)


def test_occurrences_count_within_their_window_and_the_impact_stays_when_it_has_passed():
    node = Node()
    assert [node.see(at, IO)["io"] for at in (0, 40, 61, 99)] == ["note", "note", "note", "drain"]
    [fault] = node.engine.faults().values()
    assert (fault.first, fault.count, fault.remedy) == (99, 4, "repair")
    assert node.see(1000, IO) == node.see(4599) == {"io": "drain"}
    assert node.see(4600) == {}
    assert node.see(4700, IO) == {"io": "note"}


def test_components_are_counted_apart_and_two_sources_do_not_count_one_error_twice():
    node = Node()
    node.see(0, IO, IO, symptom("io", OCCURRED, "part/1"))
    assert set(node.see(1, IO, IO, source="other").values()) == {"note"}
    node.see(2, IO, source="other")
    assert node.engine.faults()["toy/io", "part/0"].impact == "drain"


def test_a_long_window_is_counted_with_few_times_kept():
    node = Node({"code": "toy/io", "count": 500, "window": "1h"})
    engine = node.engine
    for number in range(499):
        engine.observe("toy", HostReport([IO]), number * 5)
    assert node.open() == {"io": "note"}
    assert node.see(2500, IO) == {"io": "drain"}
    assert len(json.dumps(node.engine.save())) < 3000


def test_a_state_needs_its_readings_in_a_row_and_ends_when_it_is_left_out():
    node, hung = Node(), symptom("mount", part="/a")
    readings = [[hung], [hung, hung], [], [hung], [hung], [hung], []]
    assert [bool(node.see(at, *each)) for at, each in enumerate(readings)] == [0, 0, 0, 0, 0, 1, 0]


@pytest.mark.parametrize("unread", [{"unreadable": {"/a": "why"}}, {"skipped": ["/a"]}])
def test_a_state_stays_while_its_part_is_not_read(unread):
    node = Node()
    node.see(0, symptom("fan", part="/a"), symptom("power", part="/b"))
    assert node.see(1, **unread) == node.see(2, source="other") == {"fan": "hold"}
    assert node.see(3) == {}


def test_trouble_that_must_last_opens_by_the_clock_unless_it_ends_first():
    node, silent = Node(), symptom("nfs", OCCURRED)
    assert node.see(0, silent) == node.see(59, symptom("nfs", ENDED)) == node.see(100) == {}
    assert node.see(200, silent) == node.see(259) == {}
    assert node.see(260.1) == {"nfs": "avoid"}
    assert node.see(300, symptom("nfs", ENDED), source="other") == {}


def test_no_time_passes_for_a_source_that_cannot_read():
    node = Node()
    node.see(0, IO)
    assert node.engine.tick(10_000, ["other"]) == []
    [change] = node.engine.tick(10_000, ["toy"])
    assert (change.time, change.closed_because) == (600, "it was not seen for 10 min")


def test_a_clock_that_is_set_back_delays_neither_a_quiet_time_nor_a_release():
    node = Node()
    node.see(10**9, IO, symptom("dimm", OCCURRED))
    assert node.see(100) == {"io": "note", "dimm": "drain"}
    assert node.see(700) == {"dimm": "drain"}
    assert len(node.engine.pardon(Release("r", 701), "toy", 702)) == 1


def test_a_state_that_holds_outlasts_quiet_reboot_and_release():
    node = Node({"code": "toy/fan", "closes_by": ["quiet", "reboot"], "quiet": "1m"})
    node.see(0, symptom("fan"))
    assert node.engine.tick(1000, ["toy"]) + node.engine.reboot(1001) == []
    assert node.engine.pardon(Release("r", 1002), "toy", 1002) == []
    [change] = node.engine.observe("toy", HostReport(), 1003)
    assert change.closed_because == "the node has rebooted"


def test_a_release_spares_what_has_happened_since_and_starts_the_counts_again():
    node = Node()
    node.see(0, IO, IO, IO, symptom("dimm", OCCURRED))
    node.see(20, symptom("dimm", OCCURRED))
    node.engine.pardon(Release("r", 10), "toy", 30)
    assert node.see(31, IO) == {"dimm": "drain", "io": "note"}


def test_a_warning_caps_the_impact_and_its_readings_do_not_count_as_failures():
    node, failed, warned = Node(), symptom("mount"), symptom("mount", at_most=Impact.NOTE)
    seen = [node.see(at, each).get("mount") for at, each in enumerate([warned] * 3 + [failed] * 3)]
    assert seen == [None, None, "note", "note", "note", "hold"]
    assert node.see(6, warned) == {"mount": "note"}


def test_new_rules_judge_the_evidence_that_opened_a_fault():
    node = Node()
    node.see(0, IO, IO, IO)

    def under(*site):
        engine, node.rules = node.engine, book(*site)
        engine.set_rules(node.rules, 3000, ())
        return node.open()

    assert under() == {"io": "drain"}
    assert under({"code": "toy", "impact": "abort"}) == {"io": "abort"}
    assert under({"code": "toy/io", "count": 4}) == {"io": "note"}
    assert under({"code": "toy/io", "count": 4, "impact": "note"}) == {}


@pytest.mark.parametrize(
    ("site", "expected"),
    [
        ({"impact": "hold"}, [("hold", 3, "repair"), ("note", 1, "none")]),
        ({"impact": "note"}, [("note", 3, "none"), ("note", 1, "none")]),
        ({"impact": "abort"}, [("abort", 3, "repair"), ("abort", 1, "none")]),
        ({"impact": "abort", "count": 9}, [("abort", 9, "repair"), ("note", 1, "none")]),
        ({"remedy": "reboot"}, [("drain", 3, "reboot"), ("note", 1, "none")]),
    ],
)
def test_a_sites_rule_inherits_what_it_leaves_out(site, expected):
    rules = book({"code": "toy/io", **site}).grading("toy/io/longer")
    assert [(each.impact, each.count, each.remedy) for each in rules] == expected


def test_a_sources_own_grade_beats_the_built_in_one_but_not_the_sites():
    assert book().grading("toy/fan", Impact.ABORT)[0].impact == "abort"
    site = book({"code": "toy/fan", "impact": "avoid"})
    assert site.grading("toy/fan", Impact.ABORT)[0].impact == "avoid"


def test_at_most_leaves_no_action_and_says_what_would_have_been():
    [rule] = book(at_most=Impact.NOTE).grading("toy/lockup")
    assert (rule.impact, rule.remedy, "from being hold" in rule.advice) == ("note", "none", True)


def test_texts_are_bounded_and_printable():
    node = Node()
    node.see(0, symptom("x" * 500, component="\x1b[2J" * 500, description="a\nb\udcff" * 5000))
    [fault] = node.engine.faults().values()
    assert (len(fault.code), len(fault.component), len(fault.description)) == (64, 200, 500)
    assert (fault.component + fault.description).isprintable()
    assert fault.impact == "note"


def test_a_flood_of_components_is_bounded_and_never_pushes_out_a_worse_fault():
    engine = RuleEngine(book())
    flood = [symptom("io", OCCURRED, f"disk/{number}") for number in range(3000)]
    engine.observe("toy", HostReport([*flood, symptom("dimm", OCCURRED), *flood]), 0)
    assert len(engine.save()) <= TRACKS_PER_SOURCE
    assert engine.is_open(("toy/dimm", "part/0"))


def test_a_scan_goes_by_the_files_clock_and_its_boots():
    reports = [
        HostReport([symptom("io", OCCURRED, time=5), symptom("lockup", OCCURRED, time=700)]),
        HostReport([symptom("mount")], new_boot=True, time=900),
    ]
    result = replay("toy", reports, book())
    assert [(c.time, c.fault.code, bool(c.closed_because)) for c in result.history] == [
        (5, "toy/io", False), (605, "toy/io", True), (700, "toy/lockup", False),
        (900, "toy/lockup", True), (900, "toy/mount", False),
    ]  # fmt: skip
    assert [fault.code for fault in result.open] == ["toy/mount"]


symptoms = st.builds(
    symptom,
    st.sampled_from(["fan", "dimm", "lockup", "io", "nfs", "mount"]),
    st.sampled_from([HOLDS, OCCURRED, ENDED]),
    impact=st.sampled_from([None, None, Impact.AVOID]),
    at_most=st.sampled_from([None, None, Impact.NOTE]),
)
steps = st.tuples(
    st.sampled_from([0, 1, 45, 700, -30]),
    st.sampled_from(["toy", "toy", "other", "reboot", "release", "reload", "adopt"]),
    st.lists(symptoms, max_size=4),
)


@settings(max_examples=150)
@given(st.lists(steps, max_size=15))
def test_a_restart_changes_nothing_and_every_fault_can_be_closed(steps):
    def take(engine, what, seen):
        if what == "reboot":
            return engine.reboot(now)
        if what == "release":
            return engine.pardon(Release("r", now), "toy", now)
        if what == "reload":
            return engine.set_rules(engine.rules, now, ())
        if what == "adopt":
            fault = NodeFault(source="toy", component="part/0", code="toy/io", impact="hold")
            return engine.adopt("toy", fault, now)
        return engine.observe(what, HostReport(seen), now)

    restarting, steady, now, told = Node(), RuleEngine(book()), 1000, {}
    for pause, what, seen in steps:
        now += pause
        changes = take(steady, what, seen)
        assert take(restarting.engine, what, seen) == changes
        for change in changes:
            told[change.fault.code] = None if change.closed_because else change.fault.impact
        opened = {fault.code: fault.impact for fault in steady.faults().values()}
        assert opened == {code: impact for code, impact in told.items() if impact}
    for source in ("toy", "other"):
        steady.observe(source, HostReport(), now + 1000)
        steady.pardon(Release("r", now + 1000), source, now + 1000)
    assert steady.save() == []


def faults(how_many, impact="note", **more):
    made = (
        NodeFault(source="toy", component=f"{impact}{number}", code="c", impact=impact, **more)
        for number in range(how_many)
    )
    return {(each.code, each.component): each for each in made}


def test_a_full_source_makes_room_only_for_a_worse_fault():
    pacer, notes = FaultPacer([], 0), faults(200)
    assert len(pacer.plan(notes, 0).reported) == OPEN_PER_SOURCE
    changes = pacer.plan(notes | faults(1, "drain"), 0)
    assert [each.impact for each in changes.reported + changes.closed] == ["drain", "note"]
    assert not pacer.plan(notes | faults(1, "drain"), 0).reported


def test_a_fault_that_flaps_is_left_open_and_closes_in_the_end():
    pacer = FaultPacer([], 0)
    closings = sum(len(pacer.plan(faults(turn % 2), 0).closed) for turn in range(2001))
    assert (closings, len(pacer.published), pacer.plan({}, 1).deferred) == (100, 1, True)
    assert len(pacer.plan({}, 5).closed) == 1


def test_a_rising_count_is_told_ever_more_rarely():
    pacer = FaultPacer([], 0)
    told = [at for at in range(200) if pacer.plan(faults(1, count=at), at).reported]
    assert told == [0, 10, 20, 40, 80, 160]
