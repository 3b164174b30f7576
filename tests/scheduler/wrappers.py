"""Plays the wrappers of recovering jobs, under the built-in scheduler and a virtual clock."""

from dataclasses import dataclass

from ftbus import catalog
from ftbus.events.event import Role
from tests.scheduler.test_adoption import Restorable

ranks, recovery, scheduling = catalog.ranks, catalog.recovery, catalog.scheduling


@dataclass(eq=False)
class PlayedProcess:
    job: str
    attempt: str
    node: str
    number: int
    devices: tuple
    size: int
    rank: int

    @property
    def is_standby(self):
        return self.rank >= self.size

    @property
    def key(self):
        return self.job, self.attempt, self.node


class WithWrappers(Restorable):
    """Each recovery is over at once. `recovers` is how rank 0 is bound."""

    def __init__(self, nodes, group=8):
        self.group, self.processes, self.recovers, self.obeys = group, {}, "in-place", True
        self._obeyed, self._generation = set(), 0
        super().__init__(nodes)

    def node(self, name, **settings):
        return super().node(name, **{"group": self.group, **settings})

    def running_processes(self, job=None):
        alive = (each for each in self.processes.values() if self._status(each) is None)
        return [each for each in alive if job in (None, each.job)]

    def holders(self, job="train"):
        return {each.rank: each for each in self._audible(job) if not each.is_standby}

    def standbys(self, job="train"):
        return [each for each in self._audible(job) if each.is_standby]

    def places(self, processes):
        return sorted((each.node, *each.devices) for each in processes)

    def _audible(self, job):
        return [each for each in self.running_processes(job) if each.node not in self.silent]

    def _status(self, process):
        return self.ranks[process.key][process.number]

    def end(self, process, status):
        self.ranks[process.key][process.number] = status

    def _run_agents(self):
        super()._run_agents()
        for order in self.fleet.all(scheduling.RANKS_ORDERED):
            where, size = (
                (order.event.job, order.event.attempt, order.event.node),
                order.payload.world_size,
            )
            for number, devices in order.payload.devices.items():
                if order.payload.launch.recover and number in self.ranks.get(where, ()):
                    made = PlayedProcess(*where, number, devices, size, number)
                    known = self.processes.setdefault((*where[:2], number), made)
                    assert (known.node, known.devices) == (made.node, devices), "a number is reused"
        for request in self.said("SWAP_REQUESTED"):
            if request.id not in self._obeyed and self.obeys:
                self._obeyed.add(request.id)
                named = [each for each in self._audible(request.job) if each.rank in request.ranks]
                self.replace(named, why="swap")
        for process in self.processes.values():
            if process.node not in self.silent:
                self._bind(process)
        super()._run_agents()

    def _bind(self, process):
        condition = f"rank/{process.job}/{process.attempt}/{process.number}"
        bound = self.fleet.get(ranks.RANK_BOUND, process.node, condition)
        if self._status(process) is not None:
            if bound:
                self.close(bound.event, ranks.RANK_LEFT)
        elif bound is None or bound.event.ranks != (process.rank,):
            how = self.recovers if process.rank == 0 else "restart"
            how = "standby" if process.is_standby else how
            binding = ranks.Binding(devices=process.devices, recovers=how)
            self._says(
                ranks.RANK_BOUND, binding, process, condition=condition, ranks=[process.rank]
            )

    def _says(self, kind, payload, process, **fields):
        return self.rank_says(kind, process.node, process.job, process.attempt, payload, **fields)

    def begin(self, process, why="death", within_s=300):
        self._generation += 1
        start = recovery.RecoveryStart(
            generation=self._generation, deadline=self.now + within_s, why=why
        )
        return self._says(recovery.JOB_RECOVERING, start, process, condition="recovery/1")

    def replace(self, lost, why="fault", status=0, succeeds=True):
        """These processes of a job leave, and standbys take their ranks. With too few, all end."""
        for each in lost:
            self.end(each, status)
        if not (vacant := [each for each in lost if not each.is_standby]):
            return
        job, opened = vacant[0].job, self.begin(vacant[0], why)
        standbys = [each for each in self.standbys(job) if each.attempt == vacant[0].attempt]
        self.now += 0.01
        if len(standbys) < len(vacant):
            for each in (*vacant, *self._audible(job)):
                self.end(each, 0 if each.is_standby else 75)
            end = recovery.RecoveryEnd(generation=self._generation)
            self.publish(recovery.RECOVERY_ABANDONED.closing(opened, end), Role.AGENT)
            return
        plan = recovery.RecoveryPlan(generation=self._generation, mode="in-place")
        self._says(recovery.RECOVERY_PLANNED, plan, vacant[0])
        for old, new in zip(vacant, standbys, strict=False):
            new.rank = old.rank
            taken = scheduling.Takeover(rank=old.rank, time=self.now)
            self.takeovers.setdefault(new.key, {})[new.number] = taken
        if not succeeds:
            return
        done = recovery.Resumption(generation=self._generation)
        self.publish(recovery.JOB_RECOVERED.closing(opened, done), Role.AGENT)

    def hit(self, node, device, level="RestartNPU", code="80E18005", **how):
        """A fault, with what the wrapper on that chip does about it."""
        here = (each for each in self._audible(None) if each.node == node)
        if (process := next((each for each in here if device in each.devices), None)) is None:
            return self.fault(node, device, level, code)
        fault = catalog.npu.Fault(device=device, code=code, level=level)
        named = {"condition": f"fault/{device}/{code}", "ranks": [process.rank]}
        opened = self._says(catalog.npu.NPU_FAULT, fault, process, **named)
        self.replace([process], **how)
        return opened
