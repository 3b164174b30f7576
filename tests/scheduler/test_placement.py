import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ftbus import InvalidInput, catalog
from ftbus.hostlist import compress, expand
from ftbus_agents.scheduler.builtin.spread import Spread
from tests.scheduler.rig import Builtin
from tests.support.needs import outside_data


def placed(world, *job, name="train", **need):
    world.submit(name, *job, need=need)
    world.settle()
    return world.chips(name) if name in world.running() else None


def racks(**sizes):
    world = Builtin()
    for rack, size in sizes.items():
        for number in range(1, size + 1):
            world.node(f"{rack}{number}", rack=rack)
    return world


def by_rack(chips):
    return Counter(node[0] for node, devices in chips.items() for _ in devices)


def test_a_small_job_takes_the_tightest_node_and_one_reset_group():
    world = Builtin(2, group=4)
    assert placed(world, 3, name="first") == {"n1": [0, 1, 2]}
    assert placed(world, 2, name="second") == {"n1": [4, 5]}
    assert placed(world, 1, name="third") == {"n1": [3]}


def test_a_large_job_takes_the_smallest_super_pod_that_holds_it_or_else_the_fewest():
    world = Builtin()
    for number, pod in enumerate([0, 1, 2, 0, 1, 2, 0, 1, 0]):
        world.node(f"n{number}", super_pod=pod)
    assert list(placed(world, 24, name="fits")) == ["n1", "n4", "n7"]
    assert list(placed(world, 40)) == ["n0", "n3", "n6", "n8", "n2"]


def test_chips_with_a_minor_fault_are_used_last():
    world = Builtin(2)
    world.fault("n1", 0, "SubHealthFault")
    world.fault("n2", 0, "SeparateNPU")
    assert placed(world, 14, name="sound") == {node: [*range(1, 8)] for node in ("n1", "n2")}
    assert placed(world, 1) == {"n1": [0]}


@pytest.mark.parametrize(
    ("count", "need", "nodes"),
    [
        (1, {"hosts": ["b2"]}, {"b2"}),
        (2, {"hosts": ["b2"]}, {"b1", "b2"}),
        (2, {"hosts": ["b2"], "strict": True}, None),
        (3, {"racks": ["b"]}, {"b1", "b2", "a1"}),
        (3, {"racks": ["b"], "strict": True}, None),
        (1, {"avoid": ["a", "b1"]}, {"b2"}),
        (3, {"labels": {"rack": "b"}}, None),
    ],
)
def test_locality(count, need, nodes):
    chips = placed(racks(a=2, b=2), count, 8, **need)
    assert (chips and set(chips)) == nodes


def test_spread_follows_weights_and_passes_over_dead_and_full_racks():
    weights = {"a": 5, "b": 1, "c": 1}
    world = racks(a=2, b=1, c=1, d=1)
    assert by_rack(placed(world, 14, spread="rack", weights=weights)) == {"a": 10, "b": 2, "c": 2}
    world.fault("b1", 7, "FreeRestartNPU")
    more = placed(world, 11, name="more", spread="rack", weights=weights)
    assert by_rack(more) == {"a": 6, "c": 5}


def test_the_placement_of_thousands_of_ranks_fits_one_event():
    world = Builtin(512)
    world.fault("n100", 3, "SeparateNPU")
    world.submit("train", 4095)
    [draft] = [d for d in world.core.decide(world.fleet, world.now).drafts if d.job == "train"]
    assert len(json.dumps(draft.payload)) < 300
    world.publish(draft)
    assert sum(map(len, world.chips("train").values())) == 4095
    assert catalog.scheduling.JOB_STARTED.matches(world.bus.events[-1])


HOSTS = st.tuples(st.sampled_from(["", "a", "b", "-"]), st.text("019", max_size=3)).map("".join)


@given(st.lists(HOSTS.filter(bool), min_size=1, unique=True))
def test_a_host_list_gives_back_its_nodes_in_order(nodes):
    assert expand(compress(nodes)) == nodes


def zones(*weights, counts=()):
    spread = Spread(({"zone": str(at)}, weight) for at, weight in enumerate(weights))
    for at, count in enumerate(counts):
        for member in range(count):
            spread.add((at, member), {"zone": str(at)})
    return spread


@pytest.mark.data
def test_the_topology_cases_of_tidb_operator():
    document = json.loads(outside_data("topology-cases.json").read_text())
    assert len(document["cases"] + document["head_tie_cases"]) == 5
    for case in document["cases"] + document["head_tie_cases"]:
        places, ties = case["topologies"], case in document["head_tie_cases"]
        spread = Spread(zip(places, (each or 1 for each in case["weights"]), strict=True))

        def counts(among=range(3), spread=spread):
            return [len(spread.members(at)) * (at in among) for at in range(3)]

        for step, expected in enumerate(case["expected_adds"]):
            offered = spread.next_add()
            assert expected in (offered if ties else offered[:1])
            assert "add_candidates" not in case or offered == case["add_candidates"][step]
            spread.add(step, places[expected])
        assert counts() == case["counts_after_adds"]
        for step, expected in enumerate(case["expected_dels"]):
            offered = spread.next_remove()
            assert expected in (offered if ties else offered[:1])
            assert not ties or counts(offered) == case["del_candidate_counts"][step]
            spread.remove(spread.members(expected)[0])
        assert counts() == case["final_counts"]


def test_many_places_never_collide():
    spread = zones(*[1] * 40)
    for member in range(40):
        assert spread.next_add()[0] == member
        spread.add(member, {"zone": str(member)})


def test_adding_a_member_again_moves_it_and_counts_it_once():
    spread = zones(1, 3, counts=(1, 3))
    spread.add((0, 0), {"zone": "0"})
    assert spread.next_add() == [0, 1]
    spread.add((0, 0), {"zone": "1"})
    assert (spread.members(0), len(spread.members(1))) == ([], 4)


@pytest.mark.parametrize(
    "places", [[({"z": "a"}, 0)], [({"z": "a"}, -1)], [({}, 1)], [({"z": "a"}, 1), ({"z": "a"}, 2)]]
)
def test_bad_places_are_refused(places):
    with pytest.raises(InvalidInput):
        Spread(places)


def test_a_colon_does_not_join_two_labels_and_strays_go_first():
    spread = Spread([({"a:b": "c"}, 1)])
    spread.add("inside", {"a:b": "c"})
    spread.add("stray", {"a": "b:c"})
    assert spread.members(spread.next_remove()[0]) == ["stray"]


def test_an_empty_place_comes_first_unless_it_is_not_eligible():
    assert zones(1, 5, 1, counts=(0, 1, 8)).next_add() == [0]
    assert zones(1, 1, 1, counts=(2, 0, 2)).next_add(eligible={0, 2}) == [0, 2]
