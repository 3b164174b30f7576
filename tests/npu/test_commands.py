import json

import pytest
import typer
from typer.testing import CliRunner

from ftbus.errors import InvalidInput
from ftbus.events.catalog.npu import Level
from ftbus_agents.npu.commands import policy, rank_table
from ftbus_agents.npu.policy.explain import EFFECTS

app = typer.Typer()
app.add_typer(policy, name="policy")
app.command()(rank_table)


def ftbus(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def write(path, content):
    path.write_text(json.dumps(content))
    return path


@pytest.mark.parametrize(
    ("codes", "status", "summary"),
    [
        (["AB"], 0, "0 skipped, 0 harmless"),
        (["AB", "AB"], 0, "0 skipped, 1 harmless"),
        (["AB", "nonsense"], 1, "1 skipped, 0 harmless"),
    ],
)
def test_check_fails_only_if_something_is_skipped(tmp_path, codes, status, summary):
    write(tmp_path / "faultCode.json", {"SeparateNPUCodes": codes})
    text, machine = ftbus("policy", "check", tmp_path), ftbus("policy", "check", tmp_path, "--json")
    assert (text.exit_code, machine.exit_code) == (status, status)
    assert text.stdout.splitlines()[-1] == summary
    report = json.loads(machine.stdout)
    assert (report["ok"], report["codes"]) == (status == 0, 1)
    assert [each["place"] for each in report["findings"]] == ["SeparateNPUCodes[1]"] * len(
        codes[1:]
    )


def test_what_cannot_be_read_is_bad_input(tmp_path):
    for arguments, words in (
        (("policy", "check", tmp_path), "has none of"),
        (("policy", "explain", "80E1800G"), "not a fault code"),
        (("rank-table", tmp_path / "absent"), "No such file"),
    ):
        with pytest.raises(InvalidInput, match=words):
            ftbus(*arguments)


@pytest.mark.parametrize(
    ("given", "code", "level", "words"),
    [
        ("0x80e18005", "80E18005", "RestartNPU", "3 or more episodes in 24 h"),
        ("81078603", "81078603", "NotHandleFault", "over 20 s makes it PreSeparateNPU"),
        ("abc", "00000ABC", "SeparateNPU", "notice or minor, it is NotHandleFault"),
        ("8C2FA009", "8C2FA009", "NotHandleFault", "never reported"),
        ("[0x08520003, na, NPU, na]", "[0x08520003,na,npu,na]", "SeparateNPU", "switch track"),
    ],
)
def test_explain_gives_the_level_and_the_rules(given, code, level, words):
    explained = json.loads(ftbus("policy", "explain", given, "--json").stdout)
    assert (explained["code"], explained["level"]) == (code, level)
    text = ftbus("policy", "explain", given).stdout
    assert text.startswith(f"{code} is {level}")
    assert words in text
    assert all(effect in text for effect in explained["effects"].values())


def test_explain_names_the_list_of_a_sites_own_policy(tmp_path):
    write(tmp_path / "faultCode.json", {"SubHealthFaultCodes": ["80E18005"]})
    text = ftbus("policy", "explain", "80E18005", "--policy", tmp_path).stdout
    assert "listed under SubHealthFaultCodes in faultCode.json" in text


def test_explain_agrees_with_the_catalog_on_which_levels_abort():
    assert all((EFFECTS[level].job == "aborts") == level.aborts_job for level in Level)


def test_rank_table_lists_by_rank_and_keeps_names_inert(tmp_path):
    name = "[red]a\x1b[2J"
    devices = [{"device_id": "5", "rank_id": "1"}, {"device_id": "4", "rank_id": "0"}]
    file = write(tmp_path / "t.json", {"server_list": [{"server_id": name, "device": devices}]})
    assert json.loads(ftbus("rank-table", file, "--json").stdout) == [
        {"rank": 0, "server": name, "device": 4},
        {"rank": 1, "server": name, "device": 5},
    ]
    assert ftbus("rank-table", file).stdout.splitlines()[1].split() == ["0", r"[red]a\x1b[2J", "4"]


def test_rank_table_says_that_a_table_is_initializing(tmp_path):
    result = ftbus("rank-table", write(tmp_path / "t.json", {"status": "initializing"}), "--json")
    assert (result.exit_code, json.loads(result.stdout)) == (0, [])
    assert "initializing" in result.stderr
