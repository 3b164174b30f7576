"""`ftbus run` reads a plain command line without Typer, and must read it just as Typer does."""

import inspect
import random

import pytest

from ftbus.cli.app import load
from ftbus.cli.commands import COMMANDS
from ftbus.cli.flags import flags_of, read_arguments, spelling
from ftbus.cli.run import run

FLAGS = flags_of(run)
DEFAULTS = {name: each.default for name, each in inspect.signature(run).parameters.items()}
PLAIN = {None: "1", "N": "3", "ID": "07", "TIME": "1.5m", "FILE": __file__}
ODD = ("", " ", "0", "-1", "+1", "1_0", " 2", "٣", "1e3", "--", "-", "--job", "a=b", "on", "\udcff")


@pytest.fixture(scope="module")
def parser():
    command = load("run", COMMANDS["run"])
    command.callback = lambda **arguments: arguments
    return command


def by_typer(parser, words):
    return parser.invoke(parser.make_context("run", list(words)))


def comparable(arguments):
    return {k: list(v) or None if isinstance(v, tuple | list) else v for k, v in arguments.items()}


def test_every_flag_and_variable_is_read_without_typer(parser, monkeypatch):
    for name, flag in FLAGS.items():
        text = PLAIN.get(flag.metavar, "usr1")
        words = [spelling(name), *[text] * bool(flag.metavar), "--", "train", "--job", "x"]
        quick = read_arguments(run, words)
        assert quick.keys() == {name, "command"}
        assert DEFAULTS | quick == comparable(by_typer(parser, words))
        if flag.envvar:
            with monkeypatch.context() as patch:
                patch.setenv(flag.envvar, text)
                assert read_arguments(run, ["train", "--job", "x"]) == quick


def test_whatever_is_read_without_typer_means_the_same_to_typer(parser, monkeypatch):
    rng, read = random.Random(0), 0
    for _ in range(1500):
        words = []
        with monkeypatch.context() as patch:
            for name, flag in rng.choices(list(FLAGS.items()), k=rng.randrange(4)):
                text = rng.choice(ODD) if rng.random() < 0.3 else PLAIN.get(flag.metavar, "x")
                spelt = spelling(name)
                if flag.envvar and rng.random() < 0.5:
                    patch.setenv(flag.envvar, text)
                else:
                    words += rng.choice([[spelt], [spelt, text], [f"{spelt}={text}"]])
            words += rng.choices(["--", "train", "-h", "--help", "-", "", "--obs"], k=3)
            if (quick := read_arguments(run, words)) is not None:
                read += 1
                assert DEFAULTS | quick == comparable(by_typer(parser, words)), words
    assert 300 < read < 1200
