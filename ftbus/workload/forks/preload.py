"""Imports, in a fork server, the installed modules that a program will import.

It reads the program's source, and that of the program's own modules, without running either: those
may have changed by the restart, and may do anything at import. It then imports what they import at
their top level, in their order. Like forkserver.py, it needs only the standard library.

A module is unsafe to fork with if importing it starts a thread, opens a device or a socket, or
reads a variable that differs from one generation to the next.
"""

from __future__ import annotations

import ast
import contextlib
import importlib.machinery
import importlib.util
import os
import re
import site
import sys
import sysconfig
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

# These are worth loading wherever a program imports them, even inside a function. Each brings what
# it would import by itself later: the first optimizer imports torch._dynamo, which takes as long as
# torch.
_HEAVY = {
    "torch": ("torch", "torch.distributed", "torch._dynamo"),
    "ftbus": ("ftbus.workload.guarding", "ftbus.workload.forks.warm_guard"),
}
_RECOVERY_IN_PLACE = "ftbus.workload.recovery.runner"
_CHANGES_VARIABLES = re.compile(
    r"environ\[.*\] *=[^=]|environ\.(update|setdefault|pop)|putenv|dotenv"
)
_HARMLESS_DEVICES = ("/dev/null", "/dev/urandom", "/dev/random")


class _Stop(Exception):
    """Nothing more can be imported. The arguments, if any, are an unsafe module and the reason."""


class Preloader:
    """Walks one program, and keeps the files that it has seen and the heavy modules they name."""

    def __init__(self, changing: Collection[str], excluded: Collection[str]) -> None:
        self._changing = frozenset(changing)
        self._excluded = excluded
        self._seen: set[str] = set()
        self._heavy: dict[str, None] = {}
        self._path_changed = False  # by the program, so a name may mean another module than here
        libraries = (sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib"))
        folders = (*libraries, *site.getsitepackages(), site.getusersitepackages())
        self._installed = tuple(f"{each}/" for each in folders)
        self._own_package = ""  # the one that -m names, even if it is installed

    def load(self, kind: str, target: str) -> dict[str, str]:
        """Import what is safe. If a module proves not to be, return its name with the reason."""
        try:
            if kind == "-m":
                self._own_package = target.partition(".")[0]
                self._visit_module(target, ["__main__"])
            else:
                self._visit_source(target.encode() if kind == "-c" else _read(target), "")
            for name in self._heavy:
                self._import(name, ())
        except _Stop as stop:
            return dict([stop.args] if stop.args else [])
        return {}

    def _visit_source(self, source: bytes, package: str) -> None:
        try:
            tree = ast.parse(source)
        except (SyntaxError, ValueError, RecursionError):
            return
        for node in ast.walk(tree):
            for name, _ in _imports(node, package):
                self._heavy.update(dict.fromkeys(_HEAVY.get(name.partition(".")[0], ())))
        if b".recover(" in source and _HEAVY["ftbus"][0] in self._heavy:
            self._heavy[_RECOVERY_IN_PLACE] = None
        self._visit_statements(tree.body, package)

    def _visit_statements(self, statements: Sequence[ast.stmt], package: str) -> None:
        for statement in statements:
            if isinstance(statement, ast.Try):
                self._visit_statements(statement.body, package)
            elif isinstance(statement, (ast.Import, ast.ImportFrom)):
                for name, members in _imports(statement, package):
                    self._visit_module(name, members)
            elif not isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
                self._note_effects(statement)

    def _note_effects(self, statement: ast.stmt) -> None:
        """Follow what a program does to its variables and its path, which later imports read."""
        text = ast.unparse(statement)
        self._path_changed |= "sys.path" in text
        if not _CHANGES_VARIABLES.search(text) or _set_literal_variable(statement):
            return
        if "torch" not in sys.modules:
            raise _Stop
        self._path_changed = True  # which likewise leaves only the heavy modules

    def _visit_module(self, name: str, members: Sequence[str]) -> None:
        """Import an installed module, or read one of the program's own."""
        top, *parts = name.split(".")
        try:
            spec = importlib.util.find_spec(top)
        except (ImportError, ValueError):
            return
        if spec is None or top == "ftbus":
            return
        places = spec.submodule_search_locations or [spec.origin or ""]
        built_in = spec.origin in ("built-in", "frozen")
        installed = built_in or all(each.startswith(self._installed) for each in places)
        if top in _HEAVY or (installed and top != self._own_package):
            if top in _HEAVY or not self._path_changed:
                self._import(name, members)
            return
        for part in parts:
            self._visit_own(spec)
            if (spec := _find_below(spec, part)) is None:
                return
        self._visit_own(spec)
        for member in members:
            if below := _find_below(spec, member):
                self._visit_own(below)

    def _visit_own(self, spec: importlib.machinery.ModuleSpec) -> None:
        if spec.origin and spec.origin.endswith(".py") and spec.origin not in self._seen:
            self._seen.add(spec.origin)
            self._visit_source(_read(spec.origin), spec.parent or "")

    def _import(self, name: str, members: Sequence[str]) -> None:
        if any(f"{name}.".startswith(f"{each}.") for each in self._excluded):
            return
        files, count = _open_files(), len(sys.modules)
        try:
            with _recording_variables() as read:
                __import__(name, fromlist=members)
        except ModuleNotFoundError:
            read = set()  # a program may try for what is not there
        except BaseException as error:
            raise _Stop(name, f"it raises {type(error).__name__}") from None
        if len(sys.modules) == count:
            return
        if read & self._changing:
            raise _Stop(name, f"it reads {min(read & self._changing)}")
        if opened := _open_files() - files:
            raise _Stop(name, f"it opens {min(opened)}")
        if _has_threads():
            raise _Stop(name, "it starts a thread")


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""


def _imports(node: ast.AST, package: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the absolute name of each module that a statement imports, and what it takes of it."""
    if isinstance(node, ast.Import):
        yield from ((each.name, []) for each in node.names)
    elif isinstance(node, ast.ImportFrom):
        with contextlib.suppress(ImportError):
            name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield name, [each.name for each in node.names]


def _find_below(
    package: importlib.machinery.ModuleSpec, name: str
) -> importlib.machinery.ModuleSpec | None:
    """Find a package's module without importing the package, as `find_spec` would."""
    folders = list(package.submodule_search_locations or ())
    with contextlib.suppress(KeyError):  # a namespace package looks for its imported parent
        return importlib.machinery.PathFinder.find_spec(f"{package.name}.{name}", folders)
    return None


def _set_literal_variable(statement: ast.stmt) -> bool:
    """Carry out `os.environ["A"] = "b"` or its `setdefault`, and return whether it was either."""
    text = ast.unparse(statement)
    literal = r"'([^'\\]*)'"
    if match := re.fullmatch(rf"os\.environ\[{literal}\] = {literal}", text):
        os.environ[match[1]] = match[2]
    elif match := re.fullmatch(rf"os\.environ\.setdefault\({literal}, {literal}\)", text):
        os.environ.setdefault(match[1], match[2])
    return match is not None


@contextlib.contextmanager
def _recording_variables() -> Iterator[set[str]]:
    """Yield a set that gathers the variables which are read by name, and not in a copy of all."""
    read: set[str] = set()
    kind: Any = type(os.environ)
    look_up = kind.__getitem__

    def recording(self: object, name: str) -> str:
        if sys._getframe(1).f_code.co_name not in ("copy", "__iter__"):
            read.add(name)
        return look_up(self, name)  # type: ignore[no-any-return]

    kind.__getitem__ = recording
    try:
        yield read
    finally:
        kind.__getitem__ = look_up


def _open_files() -> set[str]:
    """Return the devices, sockets and pipes that this process has open, which forks would share."""
    found = set()
    for entry in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError):
            if not entry.is_file():
                found.add(str(entry.readlink()))
    return found.difference(_HARMLESS_DEVICES)


def _has_threads() -> bool:
    """Whether a thread would be lost in a fork. OpenBLAS ends its own before one, and resumes."""

    def running() -> bool:
        return len(list(Path("/proc/self/task").iterdir())) > 1

    if running():
        os.waitpid(os.fork() or os._exit(0), 0)
    return running()
