"""A quick run of each fuzz target, on seeded mutations of its sound inputs."""

import random

import pytest

from tests.fuzz import targets
from tests.support.needs import program

RUNS = 3000
# Flags and tags that introduce a length, the largest lengths, and what filters give meaning to.
TELLING = [*(bytes([each]) for each in b'\0\1\2\4\x7f\x80\x91\xc1\xc6\xdb\xdd\xdf"\\,|=* ')]
TELLING += [b"\xff" * 4, b"\xff" * 8, b"\x91" * 400, b"9" * 30, b"all", b"\\ud800"]


def mutants(seeds):
    chance = random.Random(0)
    yield from seeds
    for _ in range(RUNS):
        data = bytearray(chance.choice(seeds))
        for _ in range(chance.randint(1, 3)):
            start, other = chance.randint(0, len(data)), chance.choice(seeds)
            spliced = other[chance.randrange(len(other)) :][: chance.randint(1, 40)]
            new = chance.choice([b"", chance.randbytes(1), chance.choice(TELLING), spliced])
            data[start : start + chance.choice([0, 1, 1, len(new), len(new), len(data)])] = new
        yield bytes(data)


def check_both_outcomes_are_common(accepted):
    assert RUNS // 50 < accepted < RUNS - RUNS // 50


@pytest.mark.parametrize("name", targets.PYTHON)
def test_a_python_parser(name):
    target, seeds = targets.PYTHON[name]
    check_both_outcomes_are_common(sum(map(target, mutants(seeds))))


@pytest.fixture(scope="module")
def executable(tmp_path_factory):
    return targets.compile_c(tmp_path_factory.mktemp("fuzz") / "libftb", program("gcc"))


@pytest.mark.cc
@pytest.mark.xdist_group("fuzz")
@pytest.mark.parametrize("name", targets.C)
def test_a_c_parser_under_the_sanitizers(executable, name):
    inputs = list(mutants(targets.C[name][1]))
    check_both_outcomes_are_common(targets.run_c(executable, name, inputs))
