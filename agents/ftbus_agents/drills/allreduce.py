"""The demo's job: ranks fit a line together, summing their gradients over loopback sockets.

    python -m ftbus_agents.drills.allreduce --dir DIR [--steps N] [--step-time SECONDS]

They meet through DIR, checkpoint there, and resume from there in the next attempt. Rank 0 writes
DIR/result.json, which is the same to the bit however often the job was interrupted.
"""

import argparse
import hashlib
import json
import os
import random
import socket
import struct
import time
from pathlib import Path
from typing import Any

import ftbus

_TRUE_WEIGHTS = (3.0, -2.0, 0.5, 7.0)
_VECTOR = struct.Struct(f"!{len(_TRUE_WEIGHTS)}d")
_HELLO = struct.Struct("!16sI")
_LEARNING_RATE = 0.05
_CHECKPOINT_STEPS = 5
_RENDEZVOUS_S = 120.0
_GUARD_WAIT_S = 5.0


def write_atomically(path: Path, value: object) -> None:
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    draft.write_text(json.dumps(value) + "\n")
    draft.replace(path)


class ProcessGroup:
    """One rank's sockets to its peers, in a star around rank 0.

    Rank 0 adds the vectors in the order of the ranks, so that rounding never varies.
    """

    def __init__(self, folder: Path, attempt: str, rank: int, size: int) -> None:
        self._rank = rank
        # A file for each attempt: the last attempt's address must never be taken for this one's.
        address = folder / f"address-{hashlib.sha256(attempt.encode()).hexdigest()[:16]}.json"
        self._peers = (
            self._accept_peers(address, size) if rank == 0 else [self._connect_to_root(address)]
        )
        for peer in self._peers:
            peer.settimeout(None)
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _accept_peers(self, address: Path, size: int) -> list[socket.socket]:
        token = os.urandom(16)
        peers: dict[int, socket.socket] = {}
        with socket.create_server(("127.0.0.1", 0), backlog=size) as server:
            server.settimeout(_RENDEZVOUS_S)
            write_atomically(address, {"port": server.getsockname()[1], "token": token.hex()})
            while len(peers) < size - 1:
                peer, _ = server.accept()
                their_token, rank = _HELLO.unpack(_receive(peer, _HELLO.size))
                if their_token == token:
                    peers[rank] = peer
        address.unlink()
        return [peers[rank] for rank in sorted(peers)]

    def _connect_to_root(self, address: Path) -> socket.socket:
        deadline = time.monotonic() + _RENDEZVOUS_S
        while time.monotonic() < deadline:
            try:
                host = json.loads(address.read_text())
                peer = socket.create_connection(("127.0.0.1", host["port"]))
            except OSError:
                time.sleep(0.01)
            else:
                peer.sendall(_HELLO.pack(bytes.fromhex(host["token"]), self._rank))
                return peer
        raise SystemExit(f"rank 0 did not appear in {address.parent}")

    def allreduce(self, vector: list[float]) -> list[float]:
        if self._rank:
            self._peers[0].sendall(_VECTOR.pack(*vector))
            return list(_VECTOR.unpack(_receive(self._peers[0], _VECTOR.size)))
        for peer in self._peers:
            theirs = _VECTOR.unpack(_receive(peer, _VECTOR.size))
            vector = [ours + other for ours, other in zip(vector, theirs, strict=True)]
        for peer in self._peers:
            peer.sendall(_VECTOR.pack(*vector))
        return vector


def _receive(peer: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := peer.recv(size - len(data))):
            raise ConnectionError("a peer closed its socket")
        data += more
    return data


def gradient(weights: list[float], step: int, rank: int) -> list[float]:
    """Return the gradient of the squared error on a sample that the step and the rank fix."""
    generator = random.Random(f"{step}/{rank}")
    sample = [generator.uniform(-1, 1) for _ in _TRUE_WEIGHTS]
    error = sum(x * (w - t) for x, w, t in zip(sample, weights, _TRUE_WEIGHTS, strict=True))
    return [2 * error * x for x in sample]


class Training:
    """One rank's training loop. Its state, the step and the weights, is also its checkpoint."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._rank = 0
        self._state: dict[str, Any] = {"steps": 0, "weights": [0.0] * len(_TRUE_WEIGHTS)}

    def save(self) -> None:
        if self._rank == 0:
            write_atomically(self._folder / "checkpoint.json", self._state)

    def run(self, job: ftbus.Job, steps: int, step_s: float) -> None:
        self._rank, size = job.rank or 0, job.size or 1
        group = ProcessGroup(self._folder, job.attempt or "", self._rank, size)
        # Rank 0 saves only after a step of all ranks, so all read the same checkpoint.
        if (checkpoint := self._folder / "checkpoint.json").exists():
            self._state = json.loads(checkpoint.read_text())
            if self._rank == 0:
                print(f"resuming after step {self._state['steps']}", flush=True)
                job.resumed(self._state["steps"])
        for step in range(self._state["steps"], steps):
            time.sleep(step_s)
            weights = self._state["weights"]
            total = group.allreduce(gradient(weights, step, self._rank))
            weights = [w - _LEARNING_RATE * g / size for w, g in zip(weights, total, strict=True)]
            self._state = {"steps": step + 1, "weights": weights}
            if (step + 1) % _CHECKPOINT_STEPS == 0:
                self.save()
            job.progress()
        if self._rank == 0:
            write_atomically(self._folder / "result.json", self._state)
            print(f"finished {steps} steps: {self._state['weights']}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--dir", type=Path, required=True, help="a folder that all ranks share")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--step-time", type=float, default=0.05, metavar="SECONDS")
    arguments = parser.parse_args()
    arguments.dir.mkdir(parents=True, exist_ok=True)
    training = Training(arguments.dir)
    with ftbus.guard(on_checkpoint=training.save) as job:
        try:
            training.run(job, arguments.steps, arguments.step_time)
        except ConnectionError:
            time.sleep(_GUARD_WAIT_S)  # the guard will end this rank, with the true cause
            raise


if __name__ == "__main__":
    main()
