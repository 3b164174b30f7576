import pytest
from hypothesis import given
from hypothesis import strategies as st

import ftbus
from ftbus.broker.streams import FilterIndex, ServerStream
from ftbus.events.filters import BadFilter, parse_filter
from ftbus.wire.events import from_draft


def event(space="ftb.npu.ascend", name="NPU_FAULT", severity="error", **fields):
    return from_draft(ftbus.Draft(space, name, severity, **fields), "id-1", "agent", 0)[0]


FAULT = event(node="n1", job="Llama", attempt="2", ranks=[3, 4])


@pytest.mark.parametrize(
    ("text", "matches"),
    [
        ("severity>=warning", True),
        ("severity>=error", True),
        ("severity>=fatal", False),
        ("severity=warning", False),
        ("severity=info|error", True),
        ("name=X|npu_fault", True),
        ("rank=4", True),
        ("rank=5|6", False),
        ("space=ftb.*.*", True),
        ("space=ftb.mpi.*|*.npu.ascend", True),
        ("space=ftb.mpi.*", False),
        ("job=*", True),
        (" job = llama , node = N1 , attempt=2, client=agent", True),
        ("job=llama,node=n2", False),
        ("id=id-1", True),
        ("cause=id-1", False),
    ],
)
def test_the_additions_to_ftbs_grammar(text, matches):
    assert parse_filter(text).matches(FAULT) is matches


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("jbo=x", "unknown key 'jbo'"),
        ("severity=loud", "unknown severity 'loud'"),
        ("severity>error", "expected key=value"),
        ("job>=a", "only severity takes >="),
        ("job!=a", "expected key=value"),
        ("rank=-1", "whole number"),
        ("job=a|", "empty value"),
        ("job=a node=b", "blank"),
        ('job="a', "never closed"),
        ("job=a,jobid=b", "given twice"),
        ("space=ftb.npu", "region.category.component"),
        ("job=" + "x" * 3000, "longer than 2048"),
    ],
)
def test_a_bad_filter_names_its_flaw(text, cause):
    with pytest.raises(ftbus.InvalidInput, match=cause):
        parse_filter(text)


names = st.text(st.characters(exclude_categories=["Cc", "Cs"]), min_size=1, max_size=30)


@given(names | st.sampled_from(["all", "*", "a,b", "a|b", 'a"b', "a=b", "a b", "\\"]))
def test_a_quoted_name_matches_itself_alone(name):
    wanted = parse_filter(f"job={ftbus.quote(name)}")
    assert wanted.matches(event(job=name))
    assert not wanted.matches(event(job=name + "x"))
    assert not wanted.matches(event())


pieces = [
    *'=,|"\\*. \t>',
    ">=",
    "all",
    "job",
    "jobid",
    "space",
    "event_space",
    "severity",
    "rank",
    "1",
]


@given(st.text() | st.lists(st.sampled_from(pieces) | st.text(max_size=2)).map("".join))
def test_any_text_is_a_filter_or_a_clear_refusal(text):
    try:
        assert parse_filter(text).matches(FAULT) in (True, False)
    except BadFilter as error:
        assert str(error).startswith("bad filter: ")


TERMS = {
    "job": ["a", "A|b", "*"],
    "node": ["n1", "n1|n2"],
    "name": ["x", "y"],
    "rank": ["0", "0|1"],
    "space": ["a.b.c", "a.*.*", "a.b.c|d.e.f"],
    "severity": ["info", "error|fatal"],
}
filters = st.fixed_dictionaries({}, optional={k: st.sampled_from(v) for k, v in TERMS.items()}).map(
    lambda terms: ",".join(f"{key}={value}" for key, value in terms.items())
)
events = st.builds(
    event,
    st.sampled_from(["a.b.c", "A.x.y", "d.e.f"]),
    st.sampled_from(["X", "y"]),
    st.sampled_from(["info", "error"]),
    job=st.sampled_from([None, "a", "B"]),
    node=st.sampled_from([None, "n1", "N2"]),
    ranks=st.lists(st.integers(0, 2), max_size=3),
)


@given(st.lists(filters, max_size=12), events)
def test_the_brokers_index_finds_each_matching_subscription_once(texts, event):
    index = FilterIndex()
    streams = [
        ServerStream(None, number, parse_filter(text), 1) for number, text in enumerate(texts)
    ]
    for stream in streams:
        index.add(stream)
    found = sorted(stream.id for stream in index.matching(event))
    assert found == [stream.id for stream in streams if stream.filter.matches(event)]
    for stream in streams:
        index.remove(stream)
    assert not index
