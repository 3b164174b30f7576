"""The program that touches mounts: `python probe.py w/scratch r/home`.

It probes each path in a thread of its own, so that a hung mount delays no other, and also writes
to those that are marked `w`. It prints "ready", and then a line of numbers for each path: its
index, the errno of statvfs, the errno of the write, and the free and total bytes and inodes.

It is started often, so it imports only what is built into the interpreter.
"""

import _thread
import posix
import sys


def probe(index: int, path: str, write: bool, done: _thread.LockType) -> None:
    numbers = [0] * 6
    try:
        # O_PATH does not set off an automounter if the mount has just expired.
        mount = posix.open(path, posix.O_PATH)
        found = posix.fstatvfs(mount)
        space = found.f_bavail * found.f_frsize, found.f_blocks * found.f_frsize
        numbers = [0, try_write(mount) if write else 0, *space, found.f_favail, found.f_files]
        posix.close(mount)
    except OSError as error:
        numbers[0] = error.errno or -1
    try:
        posix.write(1, " ".join(map(str, [index, *numbers])).encode() + b"\n")
    finally:
        done.release()


def try_write(folder: int) -> int:
    """Write to a file that never has a name, so that nothing is left even if we are killed."""
    try:
        file = posix.open(".", posix.O_TMPFILE | posix.O_WRONLY, 0o600, dir_fd=folder)
        try:
            posix.write(file, b"\n")
        finally:
            posix.close(file)
    except OSError as error:
        return error.errno or -1
    return 0


def end_with_parent() -> None:
    """Without this, each agent that is killed would leave one more process on a hung mount."""
    posix.read(0, 1)
    posix._exit(1)


def main() -> None:
    posix.write(1, b"ready\n")
    _thread.start_new_thread(end_with_parent, ())
    locks = [_thread.allocate_lock() for _ in sys.argv[1:]]
    for index, (argument, lock) in enumerate(zip(sys.argv[1:], locks, strict=True)):
        lock.acquire()
        _thread.start_new_thread(probe, (index, argument[1:], argument[0] == "w", lock))
    for lock in locks:
        lock.acquire()
    posix._exit(0)


if __name__ == "__main__":
    main()
