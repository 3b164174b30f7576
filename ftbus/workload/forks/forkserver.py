"""A fork server: a process that waits beside a rank, and forks the rank's next process on request.

It runs in the command's own interpreter, which may be as old as Python 3.9 and have no ftbus, so
this file and preload.py use only the standard library. `main` imports the program's heavy modules
once, and each fork then runs the program as the interpreter would have. A command that is not
Python's has a server too, which only `serve`s: servers.py says why.

The server takes no signals, and speaks in packets of JSON:

1. The wrapper sends any packet to have it begin, and it answers with what it has imported.
2. The wrapper sends a request, with a socket and perhaps the rendezvous's listening socket.
3. The new process sends its pid on the first socket once the reaper has adopted it, and begins when
   a byte comes back.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib.machinery
import json
import os
import runpy
import signal
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PACKET_BYTES = 128 * 1024
# What the interpreter is given with -c. Unlike a script, it leaves `__main__` empty.
# An older interpreter exits without a word, and the program is then started cold.
BOOTSTRAP = (
    "__import__('sys').version_info >= (3, 9) and "
    "__import__('runpy').run_path(__import__('sys').argv[1])['main']()"
)
_PR_SET_PDEATHSIG = 1


def serve(control: socket.socket) -> tuple[dict[str, Any], int | None]:
    """Fork for each request. Only the new process returns, with the request and its listener."""
    while True:
        packet, descriptors, _, _ = socket.recv_fds(control, PACKET_BYTES, 2)
        if not packet:
            os._exit(0)
        # It forks twice, so that the reaper, which is a subreaper, becomes the parent.
        with contextlib.suppress(OSError):
            exited, exits = os.pipe()
            descriptors += [exited, exits]
            if (middle := os.fork()) == 0:
                _fork_and_exit()
                break
            os.waitpid(middle, 0)
            os.write(exits, b"1")
        for descriptor in descriptors:
            os.close(descriptor)
    request = json.loads(packet)
    os.close(exits)
    adopted = os.read(exited, 1)
    os.close(exited)
    control.close()
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
    if request["own_group"]:
        os.setpgid(0, 0)
    with socket.socket(fileno=descriptors[0]) as gate:
        gate.setblocking(True)
        try:
            gate.send(str(os.getpid()).encode())
            released = gate.recv(1)
        except OSError:
            released = b""
    if not (adopted and released):
        os._exit(0)
    return request, descriptors[1] if len(descriptors) == 4 else None


def _fork_and_exit() -> None:
    try:
        if os.fork() == 0:
            return
    except OSError:
        pass  # the wrapper sees its socket close
    os._exit(0)


def main() -> None:
    """Preload, serve, and in each new process run the program. The settings are in sys.argv."""
    _, path, text, *arguments = sys.argv
    settings, variables = json.loads(text), dict(os.environ)
    control = socket.socket(fileno=settings["control"])
    control.setblocking(True)
    if not settings["excluded"] and not control.recv(1):
        os._exit(0)
    preloader = runpy.run_path(str(Path(path).with_name("preload.py")))["Preloader"]
    kind, target = settings["kind"], settings["target"]
    _take_arguments(kind, target, arguments)
    loader = preloader(settings["changing"], settings["excluded"])
    with _silenced():
        try:
            unsafe = loader.load(kind, target)
        except Exception:
            os._exit(1)  # a traceback of ours has no place in a healthy job's output
    if unsafe:
        # An import cannot be undone, so begin again without it.
        settings["excluded"].update(unsafe)
        again = [*settings["interpreter"], "-c", BOOTSTRAP, path, json.dumps(settings), *arguments]
        os.execvpe(again[0], again, variables)
    gc.freeze()  # or the first collection in each fork would copy most pages
    has_store = hasattr(sys.modules.get("torch.distributed"), "TCPStore")
    loaded = {"excluded": settings["excluded"], "has_store": has_store}
    control.send(json.dumps(loaded).encode())
    request, listener = serve(control)
    os.environ.update(request["variables"])
    _show_command(request["argv"])
    _reseed()
    store = None if listener is None else _serve_store(listener)
    signal.pthread_sigmask(signal.SIG_SETMASK, request["mask"])
    _run(kind, target)
    del store


def _take_arguments(kind: str, target: str, arguments: list[str]) -> None:
    """Set sys.argv and sys.path[0] as the interpreter does for a script, -m or -c."""
    sys.argv = [target if kind == "script" else kind, *arguments]
    if sys.path[:1] == [""] and kind != "-c":  # with -I or -P there is no such entry
        sys.path[0] = str(Path(target).resolve().parent if kind == "script" else Path.cwd())


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Keep the imports from the program's streams, in which its first process has its say."""
    saved = [os.dup(each) for each in range(3)]
    with Path(os.devnull).open("r+b") as nothing:
        for number in range(3):
            os.dup2(nothing.fileno(), number)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for number, descriptor in enumerate(saved):
            os.dup2(descriptor, number)
            os.close(descriptor)


def _show_command(argv: list[str]) -> None:
    """Have ps and pkill see the command, in place of this server's longer command line."""
    if hasattr(sys, "orig_argv"):
        sys.orig_argv = [sys.orig_argv[0], *argv[1:]]
    with contextlib.suppress(OSError), Path("/proc/self/mem").open("r+b", buffering=0) as memory:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        start, room = int(fields[45]), int(fields[46]) - int(fields[45])
        memory.seek(start)
        memory.write(os.fsencode("\0".join(argv))[: room - 1].ljust(room, b"\0"))


def _reseed() -> None:
    """Seed the generators that a new process would have seeded. `random` does so by itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()


def _serve_store(listener: int) -> object:
    """Serve PyTorch's store on the wrapper's socket, for `init_process_group` to share.

    That socket has been listening since before the plan. Without it, each rank that came before
    rank 0 would find the port closed, and PyTorch waits half a second before it tries again.
    """
    os.set_inheritable(listener, False)
    try:
        return sys.modules["torch.distributed"].TCPStore(
            os.environ["MASTER_ADDR"],
            int(os.environ["MASTER_PORT"]),
            is_master=True,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener,
        )
    except (KeyError, TypeError):  # a PyTorch that cannot be given a socket opens its own
        os.close(listener)
        return None


def _run(kind: str, target: str) -> None:
    """Run the program as `__main__`. The interpreter then exits in its usual way."""
    namespace = vars(sys.modules["__main__"])
    try:
        if kind == "-m":
            runpy._run_module_as_main(target)  # type: ignore[attr-defined]
        elif kind == "-c":
            exec(compile(target, "<string>", "exec", dont_inherit=True), namespace)
        else:
            path = os.path.join(Path.cwd(), target)  # noqa: PTH118 - as given, with its dots
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            namespace.update(__file__=path, __cached__=None, __loader__=loader)
            exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), namespace)
    except Exception as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # without this file's
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)
