"""Reads and loads the objects that a program names as its state, and its random generators.

Under DDP, an object's state has two sides. Its *replica* is the same in every rank, and changes
only in the update: the parameters, and the optimizer's moments. All else is the rank's *own*: it
may differ by rank, and change at any moment.
"""

import ctypes
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ftbus.arguments import bad_argument
from ftbus.workload.recovery.packing import Buffer, freeze, is_dtensor, pack, thaw

GENERATOR = "generator of "  # how the name of a global one begins


class StatePart:
    """One object with `state_dict` and `load_state_dict`. All of its state is the rank's own."""

    has_replica = False
    is_sharded = False

    def __init__(self, subject: Any) -> None:
        self.subject = subject

    @property
    def title(self) -> str:
        return type(self.subject).__name__

    def parameters(self) -> Iterator[Any]:
        return iter(())

    def whole(self) -> Any:
        return self.subject.state_dict()

    def load_whole(self, state: Any) -> None:
        self.subject.load_state_dict(state)
        if isinstance(self.subject, torch.amp.GradScaler):
            # It remembers `unscale_` until `update`, and would refuse the call of the redone step.
            getattr(self.subject, "_per_optimizer_states", {}).clear()

    def own(self) -> Any:
        return self.whole()

    def load_own(self, state: Any) -> None:
        self.load_whole(state)

    def freeze_own(self) -> Buffer:
        """Return a copy of the rank's own state, whose bytes are equal for equal states."""
        return freeze(self.own())

    def thaw_own(self, frozen: Buffer, device: torch.device) -> None:
        self.load_own(thaw(frozen, device))

    def checksum_own(self) -> int:
        packed = pack(self.own())
        packed.write(memoryview(content := bytearray(packed.size)))
        return zlib.crc32(content)


class ModulePart(StatePart):
    """A model. Its buffers, such as batch norm's, are the rank's own, and so are its modes.

    `state_dict` leaves the modes out, but a failure may come between `eval()` and `train()`.
    """

    has_replica = True

    def __init__(self, subject: Any) -> None:
        super().__init__(subject)
        self.kept_elsewhere: set[int] = set()  # the ids of the parameters that ZeRO keeps
        self._modules = list(subject.modules())
        self._has_buffers = bool(self._buffers())
        self.is_sharded = any(map(is_dtensor, subject.parameters()))

    def parameters(self) -> Iterator[Any]:
        yield from self.subject.parameters()

    def whole(self) -> Any:
        return self._without(self.kept_elsewhere), self._modes()

    def load_whole(self, state: Any) -> None:
        tensors, modes = state
        self.subject.load_state_dict(tensors, strict=False)
        for module, training in zip(self._modules, modes, strict=True):
            module.training = bool(training)

    def own(self) -> Any:
        return self._buffers() if self._has_buffers else {}, self._modes()

    def _modes(self) -> bytes:
        return bytes([module.training for module in self._modules])

    def _buffers(self) -> Any:
        return self._without(set(map(id, self.subject.parameters())))

    def _without(self, ids: set[int]) -> Any:
        state = self.subject.state_dict(keep_vars=True)
        for name in [name for name, value in state.items() if id(value) in ids]:
            del state[name]
        return state


class OptimizerPart(StatePart):
    """An optimizer. Its settings count as the rank's own, since a schedule sets them at will."""

    has_replica = True

    def parameters(self) -> Iterator[Any]:
        return (each for group in self.subject.param_groups for each in group["params"])

    def own(self) -> Any:
        groups = self.subject.param_groups
        return [{key: group[key] for key in sorted(group) if key != "params"} for group in groups]

    def load_own(self, state: Any) -> None:
        for group, settings in zip(self.subject.param_groups, state, strict=True):
            group.update(settings)


class ZeroPart(OptimizerPart):
    """A ZeroRedundancyOptimizer. A rank keeps its own shard of the moments and of the parameters.

    Its `state_dict` would gather every shard, so the local optimizer inside it is read instead.
    """

    is_sharded = True

    def _shard(self) -> list[Any]:
        return [each for group in self.subject.optim.param_groups for each in group["params"]]

    def whole(self) -> Any:
        return self.own(), self.subject.optim.state_dict(), self._shard()

    def load_whole(self, state: Any) -> None:
        settings, moments, shard = state
        self.load_own(settings)
        self.subject.optim.load_state_dict(moments)
        for parameter, saved in zip(self._shard(), shard, strict=True):
            parameter.detach().copy_(saved)
        self.subject._sync_params()


class GeneratorPart(StatePart):
    """A random generator. It is read twice in each step, so its bytes are taken directly."""

    title = "random generator"

    def freeze_own(self) -> Buffer:
        return self.whole()  # type: ignore[no-any-return]

    def thaw_own(self, frozen: Buffer, device: torch.device) -> None:
        self.load_whole(bytes(frozen))


class TorchGeneratorPart(GeneratorPart):
    """One of PyTorch's generators, given by the functions that read and set it."""

    def __init__(self, get_state: Callable[[], Any], set_state: Callable[[Any], object]) -> None:
        self._get, self._set = get_state, set_state

    def whole(self) -> bytes:
        state = self._get()
        return ctypes.string_at(state.data_ptr(), state.nbytes)

    def load_whole(self, state: bytes) -> None:
        self._set(torch.frombuffer(bytearray(state), dtype=torch.uint8))


class PythonGeneratorPart(GeneratorPart):
    """The generator behind the `random` module."""

    def whole(self) -> bytes:
        return pickle.dumps(self.subject.getstate())

    def load_whole(self, state: bytes) -> None:
        self.subject.setstate(pickle.loads(state))


class NumpyGeneratorPart(GeneratorPart):
    """The generator behind `numpy.random`, and the state that was last read from it.

    Most programs never draw from it, and `get_state` is slow. So that is called only if the
    Mersenne Twister has moved, or if a normal deviate is waiting, whose draw would not move it.
    """

    _TWISTER_BYTES = 625 * 4  # its words and its position

    def __init__(self, subject: Any) -> None:
        super().__init__(subject)
        self._twister = b""
        self._state = b""

    def whole(self) -> bytes:
        bits, twister = self.subject.get_bit_generator(), b""
        if type(bits) is self.subject.MT19937:
            twister = ctypes.string_at(bits.ctypes.state_address, self._TWISTER_BYTES)
        if not twister or twister != self._twister:
            state = self.subject.get_state(legacy=False)
            self._state, self._twister = pickle.dumps(state), b"" if state["has_gauss"] else twister
        return self._state

    def load_whole(self, state: bytes) -> None:
        self.subject.set_state(pickle.loads(state))
        self._twister = b""


def checked_state(state: object) -> list[Any]:
    """Return the objects of a `state=` argument, and refuse what has no state to give."""
    if not isinstance(state, Sequence) or isinstance(state, str | bytes):
        raise bad_argument("state", "a list, such as [model, optimizer]", state)
    for each in state:
        methods = (getattr(each, name, None) for name in ("state_dict", "load_state_dict"))
        if not (isinstance(each, torch.Generator) or all(map(callable, methods))):
            raise bad_argument("each state", "an object with state_dict and load_state_dict", each)
    return list(state)


def parts_of(objects: Iterable[Any], prefix: str) -> dict[str, StatePart]:
    """Return a part for each object, under a name that is the same in every rank."""
    return {f"{prefix}[{index}]": _part_of(each) for index, each in enumerate(objects)}


def _part_of(subject: Any) -> StatePart:
    zero = sys.modules.get("torch.distributed.optim")
    if zero and isinstance(subject, zero.ZeroRedundancyOptimizer):
        return ZeroPart(subject)
    if isinstance(subject, torch.optim.Optimizer):
        return OptimizerPart(subject)
    if isinstance(subject, torch.nn.Module):
        return ModulePart(subject)
    if isinstance(subject, torch.Generator):
        return TorchGeneratorPart(subject.get_state, subject.set_state)
    return StatePart(subject)


def global_generators(of_device: Iterable[Any]) -> dict[str, StatePart]:
    """Return the generators that a program uses without naming them."""
    parts: dict[str, StatePart] = {"random": PythonGeneratorPart(random)}
    for module in (torch, *of_device):
        parts[module.__name__] = TorchGeneratorPart(module.get_rng_state, module.set_rng_state)
    numpy = sys.modules.get("numpy")
    if numpy and hasattr(numpy.random, "get_bit_generator"):  # since NumPy 1.24
        parts["numpy"] = NumpyGeneratorPart(numpy.random)
    return {GENERATOR + name: part for name, part in parts.items()}


def leave_parameters_to_zero(parts: Iterable[StatePart]) -> None:
    """Keep a model's snapshot from repeating the parameters that ZeRO's shards already hold."""
    parts = list(parts)
    sharded = {id(each) for it in parts if isinstance(it, ZeroPart) for each in it.parameters()}
    for part in parts:
        if isinstance(part, ModulePart):
            part.kept_elsewhere = sharded


def find_unnamed(optimizer: Any, parts: Iterable[StatePart]) -> str | None:
    """Given an optimizer that has stepped, return what is plainly missing from the state."""
    parts, title = list(parts), type(optimizer).__name__
    trained = set(map(id, OptimizerPart(optimizer).parameters()))
    holders = [part for part in parts if not trained.isdisjoint(map(id, part.parameters()))]
    if not any(isinstance(part, ModulePart | ZeroPart) for part in holders):
        missing = f"the model that {title} trains"
    elif optimizer.state and not any(isinstance(part, OptimizerPart) for part in holders):
        missing = f"this program's {title}"
    else:
        return None
    # An object of the program's own class may hold both.
    others = (part for part in parts if type(part) is StatePart)
    return None if any(pack(part.whole()).tensors for part in others) else missing


def meshes_of(parts: Iterable[StatePart]) -> set[Any]:
    return {each.device_mesh for part in parts for each in part.parameters() if is_dtensor(each)}
