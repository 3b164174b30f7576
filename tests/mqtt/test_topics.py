from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ftbus import ConditionKey, InvalidInput, limits
from ftbus_agents.gateways.mqtt.topics import ABSENT, PREFIX_CHARS, Topics, level


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (None, "-"),
        ("-", "%2D"),
        ("n-001", "n-001"),
        ("a/b+c#d$e%2F", "a%2Fb%2Bc%23d%24e%252F"),
        ("训练 7", "训练 7"),
        ("\uffff", "%EF%BF%BF"),
    ],
)
def test_a_name_becomes_one_readable_level(name, expected):
    assert level(name) == expected


@given(st.text(min_size=1) | st.text("/+#$%-2DF", min_size=1))
def test_percent_decoding_gives_any_name_back(name):
    assert unquote(level(name)) == name
    assert level(name) != ABSENT and not set(level(name)) & set("/+#$\0")


def test_the_longest_names_fit_in_a_topic():
    worst = "\U0010ffff"
    key = ConditionKey("a" * 63, worst * limits.NAME_CHARS, worst * limits.CONDITION_CHARS)
    assert len(Topics("😀" * PREFIX_CHARS).condition(key).encode()) <= 65535


@pytest.mark.parametrize("prefix", ["", "/a", "a/", "a//b", "a/#", "+", "$SYS", "a\n", "a" * 256])
def test_a_prefix_that_is_no_plain_topic_is_refused(prefix):
    with pytest.raises(InvalidInput, match="prefix"):
        Topics(prefix)
