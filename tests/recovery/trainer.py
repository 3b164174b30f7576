"""A training program with every kind of state, which walks into the traps that a test has set.

    trainer.py FOLDER

It reads FOLDER/job.json, and appends what it does to FOLDER/log. A trap names a rank, a `point`
of the program, an `action`, and either a `step` or the trap that it comes `after`. It springs once.
"""

import contextlib
import datetime
import functools
import gc
import hashlib
import json
import os
import random
import signal
import socket
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor

import ftbus

folder = Path(sys.argv[1])
settings = json.loads((folder / "job.json").read_text())
kind, width = settings["kind"], settings.get("width", 16)
exec(settings.get("prelude", ""))
torch.set_num_threads(1)
step_s = 0.01


def log(what, **more):
    line = json.dumps({"what": what, "rank": job.rank, "pid": os.getpid(), **more})
    with (folder / "log").open("a") as file:
        file.write(line + "\n")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)


def reach(point, step=None):
    for number, trap in enumerate(settings.get("traps", ())):
        if (trap["point"], trap["rank"], trap.get("step", step)) != (point, job.rank, step):
            continue
        if "after" in trap and not (folder / f"trap-{trap['after']}").exists():
            continue
        with contextlib.suppress(FileExistsError):
            (folder / f"trap-{number}").touch(exist_ok=False)
            spring(trap)


def spring(trap):
    match trap.get("action", "kill"):
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "kill later":
            timer = (trap["steps"] * step_s, os.kill, (os.getpid(), signal.SIGKILL))
            threading.Timer(*timer).start()
        case "stop":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "raise":
            raise ZeroDivisionError("the program's own")
        case "wait":
            wait_until((folder / trap["file"]).exists)


class Batches:
    """Its position differs by rank, and it draws on all three global generators."""

    def __init__(self):
        self.position = 0

    def take(self):
        self.position += 1 + job.rank
        noise = random.random() + numpy.random.randn(1 + self.position % 2).sum()
        inputs = torch.randn(8, width) + noise + self.position % 7
        return inputs, inputs.sin()

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        reach("restore")
        self.position = state["position"]


class TornAdam(torch.optim.Adam):
    """At its trap, the weights are spoilt."""

    adam_step = torch.optim.Adam.step  # taken before PyTorch wraps it in the hooks

    def step(self):
        if "torch_npu" in sys.modules:
            sys.modules["torch_npu"].run_update()
        first = self.param_groups[0]["params"][0].detach()
        before = first.clone()
        first.add_(1)
        reach("update", job.step)
        first.copy_(before)
        type(self).adam_step(self)


def network():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(width, 32), torch.nn.BatchNorm1d(32), torch.nn.Tanh()]
    return torch.nn.Sequential(*layers, torch.nn.Dropout(0.2), torch.nn.Linear(32, width))


def optimizer_of(model):
    if kind == "zero":
        made = ZeroRedundancyOptimizer(model.parameters(), TornAdam, lr=0.01)
    else:
        made = TornAdam(model.parameters(), lr=0.01)
    return made, torch.optim.lr_scheduler.ExponentialLR(made, 0.99)


def usage():
    """Pages of libraries are left out, since a first recovery only touches more of them."""
    gc.collect()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    files = [os.path.realpath(each) for each in Path("/proc/self/fd").glob("*")]
    return {
        "resident": int(status["RssAnon"].split()[0]) * 1024,
        "fd": len(files),
        "task": int(status["Threads"]),
        "slots": sum(each.startswith("/dev/shm/") for each in files),
    }


def digest(model):
    tensors = [*model.state_dict().values(), *average.parameters(), torch.get_rng_state()]
    local = (each.to_local() if isinstance(each, DTensor) else each for each in tensors)
    rest = repr((batches.position, scaler.state_dict(), random.getstate()))
    data = b"".join(each.detach().numpy().tobytes() for each in local)
    return hashlib.sha256(data + rest.encode()).hexdigest()


def save():
    if job.is_saver:
        log("saved", step=job.step, digest=digest(lasting[0]))


def checkpoint(step):
    states = [each.state_dict() for each in lasting]
    generators = torch.get_rng_state(), random.getstate(), numpy.random.get_state()
    torch.save((step, states, generators), folder / f"checkpoint-{job.rank}")


def load():
    if not (path := folder / f"checkpoint-{job.rank}").exists():
        return None
    step, states, generators = torch.load(path, weights_only=False)
    for each, state in zip(lasting, states, strict=True):
        each.load_state_dict(state)
    torch.set_rng_state(generators[0])
    random.setstate(generators[1])
    numpy.random.set_state(generators[2])
    log("loaded", step=step)
    return step


def train(job):
    global step_s
    reach("set-up")
    if kind == "fsdp":
        log("models alive", count=len(models))
        models.add(model := network())
        for each in (model[0], model[4], model):
            fully_shard(each)
        wrapped, built = model, [model, *optimizer_of(model)]
        optimizer, schedule = built[1:]
    elif kind == "zero":
        wrapped, built = job.ddp(model := lasting[0]), optimizer_of(model)
        optimizer, schedule = built
    else:
        (model, optimizer, schedule), built = lasting[:3], []
        wrapped = job.ddp(model, **settings.get("ddp", {})) if kind == "ddp" else model
    if settings.get("warm_up"):  # whose constructor sets the optimizer's rate to that of step 0
        built = [schedule := torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)]
    if job.step == 0:
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(job.rank)
    for step in epochs(built, schedule):
        began = time.monotonic()
        reach("start", step)
        if step == settings.get("checkpoint"):
            checkpoint(step)
        if settings.get("digests"):
            log("digest", step=step, digest=digest(model))
        if not (folder / "hurry").exists():
            time.sleep(settings.get("pause", 0))  # so that an endless job leaves the CPU to others
        if step == 2 and job.rank == settings.get("watched"):
            baseline.update(usage())
            baseline["fd"] -= baseline.pop("slots")  # they must be gone at the end
        with wrapped.no_sync() if hasattr(wrapped, "no_sync") else contextlib.nullcontext():
            backward(wrapped)
        if step == settings.get("evaluates"):
            model.eval()
            reach("evaluation", step)
            dist.all_reduce(torch.ones(1))
            model.train()
        reach("accumulated", step)
        backward(wrapped)
        if kind == "manual":
            for each in model.parameters():
                dist.all_reduce(each.grad)
        reach("summed", step)
        if step % settings.get("update_every", 1) == 0:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            reach("updated", step)
            if settings.get("late_collective"):
                log("updated", step=step)
                dist.all_reduce(torch.ones(1))
            if settings.get("late_draw"):
                torch.rand(1)
            schedule.step()
            if kind != "fsdp":
                average.weight.detach().lerp_(model[0].weight.detach(), 0.1)
            optimizer.zero_grad()
        step_s = time.monotonic() - began
        log("step", step=step)
    reach("end")
    return digest(model)


def epochs(built, schedule):
    length = settings.get("epoch", settings["steps"])
    yield from job.steps(length, state=built)
    for end in range(2 * length, settings["steps"] + 1, length):
        schedule.step()
        batches.take()
        yield from job.steps(end)


def backward(model):
    inputs, targets = batches.take()
    scaler.scale((model(inputs) - targets).square().mean()).backward()


def trap_gloo_connection():
    """The rank is caught after it has posted its address, when its peers count on its call."""
    connect = dist.ProcessGroupGloo.__init__

    class Trapped(dist.Store):
        def __init__(self, store):
            super().__init__()
            self.store = store

        def get(self, key):
            return self.store.get(key)

        def wait(self, *arguments):
            return self.store.wait(*arguments)

        def set(self, key, value):
            self.store.set(key, value)
            reach("connect")

    def connect_with_trap(group, store, *arguments, **options):
        mine = {"point": "connect", "rank": job.rank}.items()
        if any(mine <= trap.items() for trap in settings.get("traps", ())):
            kept.append(store := Trapped(store))
        connect(group, store, *arguments, **options)

    dist.ProcessGroupGloo.__init__ = connect_with_trap


def trap_transfer():
    def trapped(call, point, *arguments):
        work = call(*arguments)
        reach(point)
        return work

    dist.isend = functools.partial(trapped, dist.isend, "give")
    dist.irecv = functools.partial(trapped, dist.irecv, "take")


kept, baseline, models = [], {}, weakref.WeakSet()
trap_gloo_connection()
trap_transfer()
lasting = [] if kind == "fsdp" else [network()]
if kind in ("ddp", "manual"):
    lasting += optimizer_of(lasting[0])
torch.manual_seed(1)
batches, average = Batches(), torch.nn.Linear(width, 32)
scaler = torch.amp.GradScaler("cpu", growth_interval=3, enabled=kind == "ddp")
lasting += [batches, average, scaler]
bystander = socket.create_server(("127.0.0.1", 0))  # as a data loader or a logger would have
near_end, far_end = socket.create_connection(bystander.getsockname()), bystander.accept()[0]

with ftbus.guard(on_checkpoint=save, hang_timeout=settings.get("hang_timeout")) as job:
    # Imports take long on a busy machine, and must not count against the group's time-out.
    (folder / f"ready-{job.rank}").touch()
    wait_until(lambda: len(list(folder.glob("ready-*"))) >= (job.size or 0))
    timeout = datetime.timedelta(seconds=settings.get("timeout", 600))
    backend = settings.get("backend")
    named = [each for each in lasting if type(each).__name__ not in settings.get("unnamed", ())]
    result = job.recover(train, state=named, load=load, backend=backend, timeout=timeout)
    near_end.sendall(b"!")
    assert far_end.recv(1) == b"!"
    if baseline:
        # What was left inside gloo ends at the group's time-out.
        wait_until(lambda: all(usage()[name] <= baseline[name] for name in ("fd", "task")))
        log("usage", before=baseline, after=usage())
    log("result", digest=result)
dist.destroy_process_group()
