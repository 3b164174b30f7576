import re
import shlex
import tomllib

import pytest

import ftbus
import ftbus.testing
import ftbus_agents.scheduler
from ftbus.cli.app import load
from ftbus.cli.commands import all_commands
from ftbus_agents.host.file import read_health_file
from ftbus_agents.npu.policy import load_policy
from ftbus_agents.repair.bmcs import read_bmcs
from ftbus_agents.scheduler.builtin.queuefile import read_queues
from tests.docs import not_run
from tests.docs.pages import PAGES, Command, blocks, commands
from tests.docs.references import pages
from tests.support.needs import ROOT


def test_the_references_are_those_of_the_code():
    for path, text in pages():
        assert path.read_text() == text, "run `make docs`"


@pytest.mark.parametrize("page", PAGES)
def test_each_example_is_run_or_has_a_reason(page):
    known = {"", "sh", "console", "python", "toml", *not_run.LANGUAGES}
    assert [each for each in blocks(page) if each.language not in known and not each.file] == []


def test_each_reason_not_to_run_still_applies():
    lines = "\n".join(command.line for page in PAGES for command in commands(page))
    assert [each for each in not_run.COMMANDS if not re.search(each, lines, re.MULTILINE)] == []
    assert not_run.PAGES.keys() <= PAGES.keys()
    assert not_run.LANGUAGES.keys() <= {each.language for page in PAGES for each in blocks(page)}


def test_shown_output_must_match_but_for_spacing_and_dots():
    command = Command("ftbus job list", "NAME  STATE\n… running")
    assert command.prints("NAME STATE\nllama  running\n")
    assert not command.prints("NAME STATE\nllama  failed\n")
    assert not command.prints("a warning\nNAME STATE\nllama  running\n")


@pytest.mark.parametrize("page", PAGES)
def test_the_parser_accepts_each_command_that_is_not_run(page):
    for line in (c.line for c in commands(page) if page in not_run.PAGES or not not_run.is_run(c)):
        if found := re.search(r"(?:^|\s)ftbus +([a-z].*?)(?: [|>&]|$)", line):
            name, *words = shlex.split(found[1])
            command = load(name, all_commands()[name])
            if hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            command.make_context(name, words)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "toml")])
def test_the_real_loaders_accept_each_toml_example(page, tmp_path):
    path = tmp_path / "example.toml"
    for block in blocks(page, "toml"):
        path.write_text(block.text)
        sections = tomllib.loads(block.text).keys()
        if "levels" in sections:
            assert load_policy(path) != load_policy(None)
            continue
        if "bmcs" in sections:
            (tmp_path / "bmc.password").write_text("secret\n")
            assert read_bmcs(path)
            continue
        if sections & {"check", "rule", "remedies", "bmc", "links"}:
            read_health_file(path, for_this_host=False)
            continue
        if not sections & {"url", "credentials", *all_commands()}:
            assert read_queues(path).keys() == sections
            continue
        for name in sections & all_commands().keys() or ["status"]:
            command = load(name, all_commands()[name])
            assert command.make_context(name, ["--config", str(path)]).default_map


def test_the_files_that_the_architecture_page_names_exist():
    paths = re.findall(r"`([a-z_]+/[\w/]*(?:\.py)?)`", PAGES["architecture"].read_text())
    homes = ROOT, ROOT / "agents/ftbus_agents"
    assert len(paths) > 40
    assert [path for path in paths if not any((home / path).exists() for home in homes)] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"\(docs/([\w/-]+)\.md\)", PAGES["README"].read_text())
    assert {"README", *listed} == PAGES.keys()


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]


@pytest.mark.parametrize("package", [ftbus, ftbus.testing, ftbus_agents.scheduler])
def test_every_public_name_exists_and_says_what_it_is(package):
    for name in package.__all__:
        assert getattr(package, name).__doc__, name
