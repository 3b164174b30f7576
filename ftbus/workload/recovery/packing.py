"""Turns any state into a small pickle and a list of tensors, so that no tensor is pickled.

A *record* is several such states in one buffer, by name. It is what a snapshot holds.
"""

import io
import math
import pickle
import struct
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

_LENGTH = struct.Struct("<q")

# Given a count of bytes and the device that a tensor belongs on, it returns the next one's bytes.
TensorSource = Callable[[int, torch.device], torch.Tensor]
Buffer = bytes | bytearray | memoryview


class Packed(NamedTuple):
    """A state's pickle, and the tensors that it leaves out, each as a view of flat bytes."""

    outline: bytes
    tensors: list[torch.Tensor]

    @property
    def size(self) -> int:
        return _LENGTH.size + len(self.outline) + sum(each.nbytes for each in self.tensors)

    def write(self, target: memoryview) -> None:
        start = _LENGTH.size + len(self.outline)
        target[:start] = _LENGTH.pack(len(self.outline)) + self.outline
        if self.tensors:
            rest = torch.frombuffer(target[start:], dtype=torch.uint8)
            pieces = rest.split_with_sizes([each.nbytes for each in self.tensors])
            for piece, tensor in zip(pieces, self.tensors, strict=True):
                piece.copy_(tensor)


def is_dtensor(value: object) -> bool:
    """The module takes long to import, and a program that has such a tensor has imported it."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def _plain_tensor(*_: object) -> None:
    """Stands in a pickle for a tensor. `_Unpacker` puts its own method in this one's place."""


def _sharded_tensor(*_: object) -> None:
    """Stands in a pickle for a DTensor, likewise."""


class _Packer(pickle.Pickler):
    """Collects the tensors that it meets."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[torch.Tensor] = []
        self._mesh_keys: dict[int, object] = {}  # by the mesh's id, since its shape is slow to read

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if is_dtensor(value):
            if (mesh := id(value.device_mesh)) not in self._mesh_keys:
                self._mesh_keys[mesh] = _mesh_key(value.device_mesh)
            layout = (self._mesh_keys[mesh], value.placements, value.shape, value.stride())
            return _sharded_tensor, (value.to_local(), *layout)
        if value.layout != torch.strided or value.is_quantized:
            return NotImplemented
        if value.numel():
            self.tensors.append(value.detach().contiguous().view(-1).view(torch.uint8))
        return _plain_tensor, (value.dtype, tuple(value.shape), value.is_cpu)


class _Unpacker(pickle.Unpickler):
    """Takes each tensor from a source, in the order in which `_Packer` met them."""

    def __init__(
        self, outline: Buffer, source: TensorSource, device: torch.device, meshes: Iterable[Any]
    ) -> None:
        super().__init__(io.BytesIO(outline))
        self._source, self._device = source, device
        self._meshes = {_mesh_key(mesh): mesh for mesh in meshes}

    def find_class(self, module: str, name: str) -> Any:
        return getattr(self, name) if module == __name__ else super().find_class(module, name)

    def _plain_tensor(self, dtype: torch.dtype, shape: tuple[int, ...], on_cpu: bool) -> Any:
        # The sender's chip may have another index than this rank's.
        device = torch.device("cpu") if on_cpu else self._device
        if size := math.prod(shape) * dtype.itemsize:
            return self._source(size, device).view(dtype).view(shape)
        return torch.empty(shape, dtype=dtype, device=device)

    def _sharded_tensor(
        self, local: torch.Tensor, mesh: object, placements: Any, shape: Any, stride: Any
    ) -> Any:
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(local, self._meshes[mesh], placements, shape=shape, stride=stride)


def _mesh_key(mesh: Any) -> object:
    """A mesh belongs to one generation's groups, so a pickle only names it."""
    return tuple(mesh.shape), mesh.mesh_dim_names


def pack(state: object, *, comparable: bool = False) -> Packed:
    """Pack a state without copying it. Equal states that are `comparable` give equal bytes."""
    packer = _Packer(file := io.BytesIO())
    packer.fast = comparable  # a memo would record which of the equal objects are the same object
    with torch.no_grad():
        packer.dump(state)
    return Packed(file.getvalue(), packer.tensors)


def unpack(
    outline: Buffer, source: TensorSource, device: torch.device, meshes: Iterable[Any] = ()
) -> Any:
    return _Unpacker(outline, source, device, meshes).load()


def freeze(state: object) -> Buffer:
    """Return a comparable copy of a small state, in the form that `Packed.write` gives."""
    packed = pack(state, comparable=True)
    if not packed.tensors:
        return _LENGTH.pack(len(packed.outline)) + packed.outline
    packed.write(memoryview(frozen := bytearray(packed.size)))
    return frozen


def thaw(frozen: Buffer, device: torch.device, meshes: Iterable[Any] = ()) -> Any:
    """Return the state that `freeze` or `Packed.write` gave, in memory of its own."""
    view = memoryview(frozen)
    start = position = _LENGTH.size + _LENGTH.unpack_from(view)[0]

    def read(size: int, target: torch.device) -> torch.Tensor:
        nonlocal position
        position += size
        stored = torch.frombuffer(view[position - size : position], dtype=torch.uint8)
        return stored.to(target, copy=True)

    return unpack(view[_LENGTH.size : start], read, device, meshes)


def write_record(parts: Mapping[str, Packed | Buffer], begin: Callable[[int], memoryview]) -> None:
    """Write a record into the buffer that `begin` returns for its size."""
    sizes = {name: it.size if isinstance(it, Packed) else len(it) for name, it in parts.items()}
    index = pickle.dumps(sizes)
    position = _LENGTH.size + len(index)
    target = begin(position + sum(sizes.values()))
    target[:position] = _LENGTH.pack(len(index)) + index
    for name, part in parts.items():
        piece = target[position : (position := position + sizes[name])]
        if isinstance(part, Packed):
            part.write(piece)
        else:
            piece[:] = part


def read_record(record: memoryview) -> dict[str, memoryview]:
    position = _LENGTH.size + _LENGTH.unpack_from(record)[0]
    parts = {}
    for name, size in pickle.loads(record[_LENGTH.size : position]).items():
        parts[name] = record[position : (position := position + size)]
    return parts
