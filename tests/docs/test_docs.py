import ast
import inspect
import re
import shlex
import tomllib

import pytest
import typer

import ftbus
import ftbus.testing
import ftbus_agents.scheduler
from ftbus.cli.commands import all_commands
from ftbus.cli.main import app, load
from tests.docs.references import pages
from tests.support.needs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_the_references_are_those_of_the_code():
    for path, text in pages():
        assert path.read_text() == text, "run `make docs`"


@pytest.mark.parametrize("name", ["README.md", "docs/sdk.md"])
async def test_the_sdk_examples_run(cluster, monkeypatch, name):
    cluster.broker()
    monkeypatch.setenv("FTBUS_URL", cluster.url)
    names, examples = {}, blocks(ROOT / name, "python")
    assert examples
    for example in examples:
        running = eval(compile(example, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
        if inspect.iscoroutine(running):
            await running


@every_page
def test_each_command_in_the_docs_has_those_flags(page):
    root = typer.main.get_command(app)
    for block in blocks(page, "sh"):
        for line in re.findall(r"(?:^|\s)ftbus +([a-z].*)", block.replace("\\\n", " ")):
            words = shlex.split(re.split(r" (?:--|\||&&|&|;|>) ", line + " ")[0], comments=True)
            command = root.get_command(None, words.pop(0))
            assert command is not None, line
            if hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            known = {flag for param in command.params for flag in param.opts}
            assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, (
                line
            )


@every_page
def test_each_settings_file_in_the_docs_is_accepted(page, tmp_path):
    for block in blocks(page, "toml"):
        (tmp_path / "ftbus.toml").write_text(block)
        for daemon in tomllib.loads(block).keys() & all_commands().keys():
            arguments = ["--config", str(tmp_path / "ftbus.toml")]
            assert load(daemon, all_commands()[daemon]).make_context(daemon, arguments).default_map


@every_page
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
