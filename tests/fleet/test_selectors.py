"""What the NODES of a command stand for."""

import pytest

from ftbus import InvalidInput
from ftbus_agents.fleet.selector import select_nodes

KNOWN = {
    "n1": {"rack": "r1", "hall": "A"},
    "n2": {"rack": "r2", "hall": "A"},
    "n3": {"rack": "r2", "hall": "B"},
    "rack=r1": {},
}


@pytest.mark.parametrize(
    ("arguments", "selected"),
    [
        (["n3", "n[1-3]"], ["n3", "n1", "n2"]),
        (["rack=r2"], ["n2", "n3"]),
        (["rack=r2,hall=A"], ["n2"]),
        (["rack=r2,n[1-2]"], ["n2"]),
        (["hall=B", "n1", "rack=r2"], ["n3", "n1", "n2"]),
        (["rack=r1"], ["rack=r1"]),
    ],
)
def test_arguments_add_up_and_the_terms_of_one_must_all_hold(arguments, selected):
    assert select_nodes(arguments, KNOWN) == selected


@pytest.mark.parametrize(
    ("argument", "said"),
    [
        ("rack=r9", "no node matches rack=r9: the values of rack are r1, r2"),
        ("row=1", "no node has a label row, only hall, rack"),
        ("rack=r1,hall=B", "must all hold"),
        ("rack=r2,r1", "no node named r1"),
        ("rack=", "bad selector 'rack='"),
        ("n[1-20]", "no node named n4, n5, n6, n7, n8 and 12 more"),
    ],
)
def test_an_argument_that_selects_nothing_is_refused_with_the_cause(argument, said):
    with pytest.raises(InvalidInput, match=said):
        select_nodes(["n1", argument], KNOWN)


def test_a_fleet_with_no_labels_is_told_where_they_come_from():
    with pytest.raises(InvalidInput, match="--label rack=r7"):
        select_nodes(["rack=r2"], {"n1": {}})
