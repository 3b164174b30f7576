"""A process from the fork server must be what the interpreter would have made, only sooner."""

import json
import sysconfig
import textwrap
import venv
from pathlib import Path

import pytest

from ftbus.workload.forks.servers import read_python_command
from tests.workload.rig import RUN, statuses

# It describes itself, and fails the first time. The second process is then a fork.
MIRROR = """\
import atexit, json, os, pathlib, random, sys, zlib
def facts():
    main, status = sys.modules["__main__"], pathlib.Path("/proc/self/status").read_text()
    return {
        "argv": sys.argv, "orig_argv": sys.orig_argv, "path": sys.path, "flags": repr(sys.flags),
        "options": [sys.warnoptions, sys._xoptions], "executable": sys.executable,
        "main": [sorted(vars(main)), getattr(main, "__file__", None), main.__package__],
        "is_main": vars(main) is globals(), "loader": repr(main.__loader__).split()[0],
        "variables": [
            zlib.crc32(repr(each).encode()) for each in os.environ.items() if "FTBUS" not in each[0]
        ],
        "files": [os.readlink(f"/proc/self/fd/{n}") for n in range(3)],
        "descriptors": len(os.listdir("/proc/self/fd")), "unbuffered": sys.stdout.write_through,
        "signals": [line for line in status.split("\\n") if line[:4] in ("SigB", "SigI", "SigC")],
        "place": [os.getppid(), os.getsid(0), os.getpgrp() == os.getpid(), os.getcwd()],
        "preloaded": "slow" in before, "random": random.random(),
    }
before = set(sys.modules)
import slow
atexit.register(lambda text=json.dumps(facts()): print(text))
raise ValueError("a bug")
"""
COMMANDS = {
    "script": "{python} -u -W error -Xdev ./pkg/../train.py -m x",
    "module": "{python} -Bm pkg --flag",
    "isolated": "{python} -I train.py",
    "text": "{python} -c {mirror} one",
    "executable": "./executable a",
    "shell": "sh shell.sh",
}


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """An interpreter with no ftbus, and the folder of its installed modules."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    installed = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    modules = {
        "slow": "",
        "threads": "import _thread, time; _thread.start_new_thread(time.sleep, (99,))",
        "device": "held = open('/dev/zero')",
        "identity": "import os; port = os.environ.get('MASTER_PORT')",
        "above_identity": "import identity",
        "copies": "import os; names = list(os.environ.copy())",
        "tuned": "import os; tuning = os.environ.get('TUNING')",
        "late": "",
    }
    for name, text in modules.items():
        (installed / f"{name}.py").write_text(text)
    return folder / "bin" / "python"


async def run_twice(rig, commands):
    """Run each command as a job that fails twice, and return each job's output."""
    flags = ("env", "-C", rig.folder, *RUN, "--recover", "--max-recoveries", "1", "--")
    jobs = {
        name: rig.rank(*flags, *command, job=name, MASTER_ADDR="head", FTBUS_DEVICES=str(number))
        for number, (name, command) in enumerate(commands.items())
    }
    assert await statuses(*jobs.values()) == [1] * len(jobs)
    return {name: job.output for name, job in jobs.items()}


async def test_a_fork_sees_all_that_the_first_process_saw(rig, bare):
    (rig.folder / "pkg").mkdir()
    for name in ("train.py", "pkg/__main__.py"):
        (rig.folder / name).write_text(MIRROR)
    (rig.folder / "executable").write_text(f"#!{bare} -u\n{MIRROR}")
    (rig.folder / "executable").chmod(0o755)
    (rig.folder / "shell.sh").write_text(f"exec {bare} train.py")
    commands = {
        name: [word.format(python=bare, mirror=MIRROR) for word in text.split()]
        for name, text in COMMANDS.items()
    }
    for name, output in (await run_twice(rig, commands)).items():
        lines = output.splitlines()
        first, second = (json.loads(line) for line in lines if line.startswith("{"))
        assert (first.pop("preloaded"), second.pop("preloaded")) == (False, name != "shell"), name
        assert first.pop("random") != second.pop("random")
        assert first == second, name
        rest = [line for line in lines if not line.startswith(("{", "ftbus: "))]
        assert rest[: len(rest) // 2] == rest[len(rest) // 2 :], name  # the two tracebacks


async def test_only_what_is_installed_and_safe_to_fork_with_is_preloaded(rig, bare):
    program = """
        import sys
        before = set(sys.modules)
        import os, threads, device, above_identity, copies
        os.environ["TUNING"] = "high"
        from own import helper
        os.environ["COMPUTED"] = str(1 + 1)
        import late
        names = "threads device identity above_identity copies own own.helper tuned late".split()
        print("preloaded:", *(name for name in names if name in before), helper.tuned.tuning)
        sys.exit(1)
    """
    (rig.folder / "train.py").write_text(textwrap.dedent(program))
    (rig.folder / "own").mkdir()
    (rig.folder / "own" / "helper.py").write_text(
        "try:\n    import tuned, absent\nexcept ImportError:\n    pass"
    )
    [output] = (await run_twice(rig, {"train": [bare, "train.py"]})).values()
    assert [line for line in output.splitlines() if "preloaded:" in line] == [
        "preloaded: high",
        "preloaded: copies tuned high",
    ]
    assert "threads is imported anew, since it starts a thread" in output
    assert "device is imported anew, since it opens /dev/zero" in output
    assert "above_identity is imported anew, since it reads MASTER_PORT" in output


@pytest.mark.parametrize(
    "command",
    ["python", "python -", "python -i {script}", "python -m", "python --version", "python {folder}",
     "python {archive}", "python absent.py", "bash {script}", "{script}"],
)  # fmt: skip
def test_what_a_fork_cannot_stand_in_for_is_executed_again(tmp_path, command):
    (script := tmp_path / "train.py").write_text("#!/bin/sh\n")
    script.chmod(0o755)
    (archive := tmp_path / "train.pyz").write_bytes(b"PK\3\4\0\0")
    words = command.format(script=script, folder=tmp_path, archive=archive).split()
    assert read_python_command(words, None) is None
