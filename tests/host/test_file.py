"""The health file, and `ftbus health`."""

import json
import re
import subprocess
import sys

import pytest

from ftbus.errors import InvalidInput
from ftbus_agents.host.file import read_agents_file, read_health_file
from ftbus_agents.host.patterns import PatternMatcher
from ftbus_agents.host.registry import SOURCES

EXAMPLE = """\
sources = ["kernel", "sysfs", "mounts", "bmc", "links"]   # a ] and a " in a comment
root = "/"

[[check]]
name = "scratch"
command = [
  "check_disk", "-c", "10%",  # [
  "-p", '''/scr
atch''',
]
every = "30s"
impact = "drain"

[[rule]]
event = "space=site.disk.smart,name=DISK_FAILING"
impact = "drain"
remedy = "repair"

[remedies]
reboot = ["systemctl", "reboot"]
burn_in = [["ascend-dmi", "-dg"]]
"""


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (path := tmp_path / "health.toml").write_text(text)
        return read_health_file(path, **options)

    return read


def names(file):
    return [plan.name for plan in file.plans]


def test_an_empty_file_has_every_source_and_a_simulated_node_only_those_it_names(read):
    everything = [source.name for source in SOURCES]
    assert names(read("")) == names(read('root = "/"', simulated=True)) == everything
    assert not any(plan.required for plan in read("").plans)
    assert names(read("", simulated=True)) == []
    assert names(read("[mounts]", simulated=True)) == ["mounts"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_example_is_read_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "h.toml").write_bytes(EXAMPLE.replace("\n", "\r\n").encode(encoding))
    file = read_health_file(path)
    assert (names(file)[-1], file.plans[-1].settings.every) == ("check/scratch", 30)
    assert file.rules.grading("check/scratch")[0].impact == "drain"
    assert file.rules.grading("event/DISK_FAILING")[0].closes_by == ("person", "probe")
    assert file.remedies.reboot == ("systemctl", "reboot")


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ('"sysfs"', '"sysf"', 1, "did you mean sysfs?"),
        ('root = "/"', 'root = "/nowhere"', 2, "not a folder"),
        ('root = "/"', 'rot = "/"', 2, "did you mean root?"),
        ('root = "/"', "root = 5", 2, "a path"),
        ("[[check]]", "[check]", 4, "two brackets"),
        ('name = "scratch"', "", 4, "name: it is missing"),
        ('name = "scratch"', 'name = "a b"', 5, "only letters"),
        ('name = "scratch"', 'nam = "scratch"', 5, "did you mean name?"),
        ('"10%"', "10", 6, "text, in quotes"),
        ('"30s"', '"30 parsecs"', 11, "not a duration"),
        ('"30s"', "0", 11, "more than 0"),
        ('"30s"', "true", 11, "not a duration"),
        ('"30s"', '"30s', 11, "not valid TOML"),
        ('every = "30s"', "count = 1.5", 11, "whole number"),
        ('"drain"\n\n', '"evict"\n\n', 12, "'hold', 'drain' or 'abort', not 'evict'"),
        ("[[rule]]", '[[check]]\ncommand = ["x"]\nname = "scratch"\n[[rule]]', 16, "another check"),
        ("[[rule]]", '[[check]]\nname = "b"\ncommand = "x -y"\n[[rule]]', 16, "list of words"),
        ("space=site.disk.smart,", "colour=red,", 15, "colour"),
        ("space=site.disk.smart,name=DISK_FAILING", "severity=fatal", 15, "a space or a name"),
        ("site.disk.smart", "ftb.node.ftbus", 15, "ftbus's own"),
        ("event = .*", "", 14, "a code, a pattern or an event"),
        ("event = .*", 'code = "disk/io-eror"', 15, "did you mean disk/io-error?"),
        ("event = .*", "pattern = '(a'", 15, "no regular expression"),
        ("event = .*", "pattern = '[[:digit:]]'", 15, "no regular expression"),
        ("event = .*", "pattern = '(?:|){40}(?:(?=)|(?=)){99}(?!)'", 15, "too long on any line"),
        ("event = .*", "pattern = 'a|'", 15, "every line"),
        ("event = .*", 'pattern = "\\\\bword"', 15, "single quotes"),
        ("event = .*", "pattern = 'a'\ncomponent = '{b}'", 16, "no group"),
        ("event = .*", "pattern = 'a'\ncloses_by = 'probe'", 16, "no probe ends"),
        ('impact = "drain"\nremedy', "remedy", 14, "impact: it is missing"),
        ('"repair"', '"reset"', 17, "'none', 'reboot' or 'repair'"),
        ('remedy = "repair"', "count = 3", 17, "needs a window"),
        ('remedy = "repair"', "closes_by = []", 17, "empty"),
        ("reboot = ", "rebot = ", 20, "did you mean reboot?"),
        ("[remedies]", "[mounts]\nnonsense = 1\n[remedies]", 20, "no key 'nonsense'"),
        ('"-dg"]]', '"-dg"]', 21, "not valid TOML"),
    ],
)
def test_a_bad_file_names_its_line(read, old, new, line, words):
    text = re.sub(old if old.endswith(".*") else re.escape(old), new, EXAMPLE, count=1)
    with pytest.raises(InvalidInput) as refusal:
        read(text)
    assert re.search(rf"health.toml\b.* line {line}\b", str(refusal.value)), refusal.value
    assert words in str(refusal.value)


def test_with_no_file_in_the_usual_place_faults_are_only_recorded(tmp_path):
    file = read_agents_file(tmp_path / "etc/ftbus/health.toml", simulated=False)
    rules = [rule for code in file.rules.codes() for rule in file.rules.grading(code)]
    assert {(rule.impact, rule.remedy) for rule in rules} == {("note", "none")}
    assert (file.root, len(file.plans)) == (tmp_path, len(SOURCES))
    with pytest.raises(InvalidInput, match="cannot read"):
        read_agents_file(tmp_path / "health.toml", simulated=False)


def test_each_built_in_rule_has_advice_and_each_wording_a_grade(read):
    rules = read("").rules
    assert [r.code for r in rules.builtin if not (r.advice or r.only_adds_wording)] == []
    assert [r.code for r in rules.builtin if not rules.knows(r.code)] == []


def test_rules_that_match_different_things_get_different_codes(read):
    filters = ["name=HOT,severity=warning", "name=HOT,severity=fatal", "name=HOT,severity=fatal"]
    file = read("".join(f'[[rule]]\nevent = "{each}"\nimpact = "hold"\n' for each in filters))
    first, second, third = (rule.code for rule in file.rules.site)
    assert (first, first == second, second == third) == ("event/HOT", False, True)


def test_a_pattern_that_would_take_years_is_switched_off_and_the_others_go_on(read):
    patterns = "(a+)+$", r"evicted by (?P<by>\w+)"
    text = "".join(f"[[rule]]\npattern = '{each}'\nimpact = 'hold'\n" for each in patterns)
    matcher = PatternMatcher(read(text + "component = 'lustre/{by}'").rules)
    try:
        lines = ["a" * 99 + "!", "\udcff evicted by ost3", "I/O error, dev sda, sector 1 op 0x0"]
        nothing, ours, built_in = matcher.match(lines)
        assert [rule.pattern for rule in matcher.too_slow] == ["(a+)+$"]
        assert matcher.match(["aaa"]) == [None]
    finally:
        matcher.close()
    assert (nothing, ours.code, ours.component) == (None, "pattern/evicted-by", "lustre/ost3")
    assert built_in.builtin


def health(folder, *arguments):
    command = [sys.executable, "-m", "ftbus", "health", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_check_runs_each_source_once_and_fails_if_one_cannot_read(tmp_path):
    (tmp_path / "h.toml").write_text(
        'root = "."\nsources = ["kernel"]\n'
        '[[check]]\nname = "full"\ncommand = ["sh", "-c", "echo [bold]no room; exit 2"]\ncount = 3'
    )
    done = health(tmp_path, "check", "h.toml", "--json")
    answer = json.loads(done.stdout)
    assert [(each["source"], each["state"]) for each in answer["sources"]] == [
        ("kernel", "failed"), ("check/full", "ok"),
    ]  # fmt: skip
    assert [each["description"] for each in answer["faults"]] == ["[bold]no room"]
    assert done.returncode == 1


def test_scan_shows_what_a_sites_pattern_would_have_opened_and_closed(tmp_path):
    (tmp_path / "h.toml").write_text(
        "root = '/host'\n[[rule]]\npattern = 'evicted'\nimpact = 'drain'"
    )
    (tmp_path / "log").write_text("[ 10.0] evicted \x1b[2J\n[ 9000.0] all is well\n")
    done = health(tmp_path, "scan", "--kernel-log", "log", "--health", "h.toml")
    assert [" ".join(line.split()) for line in done.stdout.splitlines()[1:]] == [
        r"10.0 drain pattern/evicted kernel evicted \x1b[2J",
        "3610.0 closed pattern/evicted kernel it was not seen for 60 min",
        "Nothing is open at the end.",
    ]
