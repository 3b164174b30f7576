"""Declared events, and one table of schema files for C and Python."""

import pytest

import ftbus
from ftbus.client.declared import DeclaredEvents
from ftbus.testing import local_bus
from tests.support.waiting import take

SPACE = "ftb.mpi.example"
BOTH = {"Up": "info", "DOWN": "fatal"}
BAD_FILE, BAD_FIELD = -11, -8
GOOD_FILES = [
    "start\nftb.mpi.example\nUp info\nDOWN fatal\nend\n",
    "start FTB.MPI.EXAMPLE Up INFO DOWN Fatal end",
    "start\nftb.mpi.example\nUp, info\nDOWN,fatal\nend\n",
    "\ufeffstart # 事件 end\r\n\tftb.mpi.example\r\nUp\tinfo#x\r\nDOWN fatal\r\nend\r\n",
    "# old Mac\rstart\rftb.mpi.example\rUp info\rDOWN fatal\rend\r",
    "stray start ftb.mpi.example Up info end words start ftb.mpi.example DOWN fatal end END",
    "start ftb.mpi.example Up info up error DOWN fatal end",
]
BAD_FILES = {
    "": (BAD_FILE, "has no `start`"),
    "START ftb.mpi.example Up info END": (BAD_FILE, "has no `start`"),
    "\nstart ftb.mpi.example\nUp info\n": (BAD_FILE, "line 2: this `start` has no `end`"),
    "start ftb.mpi.example Up info END": (BAD_FILE, "has no `end`"),
    "start\nftb.mpi.other\nUp info\nend": (BAD_FILE, "line 2: expected the space"),
    "start ftb.mpi.example\nUp info\nDOWN dire\nend": (BAD_FIELD, "line 3: DOWN has the unknown"),
    "start ftb.mpi.example Up info DOWN end": (BAD_FIELD, "unknown severity 'end'"),
    "start ftb.mpi.example Up info link-down fatal end": (BAD_FIELD, "the name 'link-down'"),
    f"start ftb.mpi.example Up info {'X' * 32} fatal end": (BAD_FIELD, "1 to 31"),
}


@pytest.fixture
def saved(tmp_path):
    def save(text):
        path = tmp_path / "events; $(true).ftb"
        path.write_bytes(text.encode())
        return path

    return save


@pytest.mark.parametrize("text", GOOD_FILES)
def test_python_reads_a_schema_file(text, saved):
    assert DeclaredEvents(print, SPACE, saved(text)).events == BOTH


@pytest.mark.parametrize("text", BAD_FILES)
def test_python_says_what_is_wrong_with_a_schema_file(text, saved):
    with pytest.raises(ftbus.InvalidInput, match=BAD_FILES[text][1]):
        DeclaredEvents(print, SPACE, saved(text))


@pytest.mark.cc
@pytest.mark.xdist_group("libftb")
def test_c_reads_the_same_files_and_declares_nothing_from_a_bad_one(shell, saved, tmp_path):
    shell.connect(SPACE)
    shell.subscribe(f"event_space={SPACE}")
    for text, (code, _) in BAD_FILES.items():
        assert shell.code("schema", 0, saved(text)) == code, text
        assert "line" in shell.warnings[-1]
        assert shell.code("publish", 0, "Up", "", 1) == -12
    assert shell.code("schema", 0, tmp_path) == shell.code("schema", 0, "/dev/zero") == BAD_FILE
    for client, text in enumerate(GOOD_FILES, 1):
        shell.connect(SPACE, client=client)
        shell.do("schema", client, saved(text))
        for name, severity in BOTH.items():
            shell.publish(name, client=client)
            assert shell.next().severity.lower() == severity, text


async def test_a_declared_event_has_its_declared_severity_and_the_callers_spelling():
    async with local_bus() as bus, bus.subscribe() as events:
        declared = bus.declare(SPACE, BOTH)
        with pytest.raises(ftbus.InvalidInput, match="'Sideways' is not declared"):
            await declared.publish("Sideways")
        stored = await declared.publish("down", job="llama", ranks=[3])
        assert await take(events) == [stored]
    assert (stored.space, stored.name, stored.severity) == (SPACE, "down", "fatal")
    assert (stored.job, stored.ranks) == ("llama", (3,))


@pytest.mark.xdist_group("libftb")
def test_the_blocking_bus_declares_from_a_path(shared, saved, space):
    with ftbus.connect_blocking(shared.url, timeout=None) as bus:
        declared = bus.declare(space, str(saved(f"start {space} Up warning end")))
        assert declared.publish("Up").severity == "warning"


@pytest.mark.parametrize(
    ("space", "events", "complaint"),
    [
        ("ftb.slurm", {}, "region.category.component"),
        (f"a.b.{'c' * 60}", {}, "63 characters"),
        (SPACE, {"Up": 3}, "unknown severity"),
        (SPACE, ["Up"], "a mapping"),
        (SPACE, "/no/such/file", "cannot read"),
    ],
)
def test_a_bad_declaration_is_refused(space, events, complaint):
    with pytest.raises(ftbus.InvalidInput, match=complaint):
        DeclaredEvents(print, space, events)
