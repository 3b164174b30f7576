"""What a failure costs a training job, under ftbus and under its peers, and what a step costs.

Every system trains the job in training/task.py on four gloo ranks. A sample runs from the failure
of one rank, at a random moment of a step, until all ranks have finished a step in a new group.
ftbus goes through real wrappers, agents and a synced broker, with its default settings.

- In place: beside torchft and NVRx, each with its default intervals and with short ones. Both get
  spares that have done their set-up, and a time-out for collectives far below their default; their
  programs say which. They know nothing of chips, so a chip's fault is set against their kill.
- Warm restart: one unchanged program, which saves each step in shared memory, under torchrun alone
  and under torchrun with `ftbus run --recover`.
- A healthy step: a job under ftbus and one without it both stay alive, and take short turns on the
  cores. Each turn is set against the other job's in the same round, so the host's drift cancels.

A sample that has not ended after LIMIT_S is counted as unfinished, and left out of the median.
"""

import contextlib
import json
import math
import os
import random
import signal
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.processes import FTBUS, ROOT, family
from benchmarks.reaction import FATAL, cluster_of
from benchmarks.report import figure, heading
from tests.support.netns import private_network

RANKS = int(os.environ.get("BENCH_RANKS", "4"))
VICTIM = RANKS // 2  # not rank 0, whose death NVRx does not survive
SAMPLES = int(os.environ.get("BENCH_SAMPLES", "5"))
SLOW_SAMPLES = min(SAMPLES, 3)  # of what takes several seconds
LIMIT_S = float(os.environ.get("BENCH_LIMIT_S", "30"))
START_S = 4 * LIMIT_S
HANG_TIMEOUT_S = 3
SETTLING_STEPS = 10
TURN_STEPS = 6
TURNS_S = 4 * SAMPLES
PROGRAMS = ROOT / "benchmarks" / "training"
TORCH, TORCHFT = (ROOT / ".tools" / "environments" / name / "bin" for name in ("torch", "torchft"))
RECOVER = (*FTBUS, "run", "--recover", "--max-recoveries", "100", "--")


class FinishedStep(NamedTuple):
    """One line of a job's log, as `task.mark_step` writes it."""

    time: float
    rank: int
    joined: float
    pid: int
    wrapper: int  # the number with which its wrapper was started


class TrainingJob:
    """One job's processes, in a network of their own, and the steps that they have finished."""

    def __init__(self, cluster, folder, inside):
        self.cluster, self.folder, self._inside = cluster, folder, inside
        self.steps = []
        self.variables = {
            "BENCH_FOLDER": str(folder),
            "BENCH_RANKS": str(RANKS),
            "BENCH_VICTIM": str(VICTIM),
            "FTBUS_JOB": folder.name,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": "29500",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "PYTHONSAFEPATH": "",  # the programs import their neighbours
            "TMPDIR": str(cluster.folder),
        }
        self._processes = []
        self._workers = 0  # the ranks and the spares
        self._log = (folder / "steps").open("a+")
        self._unfinished = ""  # a read can come in the middle of a line's write

    def start(self, *command, workers=1, **variables):
        variables = self.variables | {name: str(value) for name, value in variables.items()}
        self._processes.append(self.cluster.spawn(*self._inside, *command, env=variables))
        self._workers += workers

    def start_ranks(self, *command, standbys=0):
        """Start each rank by itself, as a scheduler does."""
        for number in range(RANKS + standbys):
            node, device = chip_of(number)
            place = {"RANK": number, "WORLD_SIZE": RANKS, "BENCH_WRAPPER": number}
            place |= {"FTBUS_RANK": number, "FTBUS_WORLD_SIZE": RANKS, "FTBUS_DEVICES": device}
            self.start(*command, FTBUS_URL=self.cluster.node_url(node), FTBUS_ATTEMPT=1, **place)

    def wait_ready(self):
        """A program that cannot even start ends the benchmark, since that is no result."""

        def is_ready():
            for process in self._processes:
                assert process.popen.poll() is None, process.output
            return len(list(self.folder.glob("ready-*"))) >= self._workers

        wait_for(is_ready, START_S)

    def wait_steps(self, count, *, after=0.0, joined_after=0.0):
        """Return each rank's next `count` steps, once all have finished them."""

        def finished():
            *lines, self._unfinished = (self._unfinished + self._log.read()).split("\n")
            self.steps += [FinishedStep(*json.loads(line)) for line in lines]
            new = [each for each in self.steps if each.time > after and each.joined > joined_after]
            by_rank = [[each for each in new if each.rank == rank][:count] for rank in range(RANKS)]
            return all(len(steps) == count for steps in by_rank) and by_rank

        return wait_for(finished, LIMIT_S)

    def sample(self, fail):
        """Call `fail` with the victim's last step, and return how long the job takes to go on."""
        *_, before, last = self.wait_steps(SETTLING_STEPS, after=time.monotonic())[VICTIM]
        time.sleep(random.uniform(0, last.time - before.time))
        began = time.monotonic()
        fail(self, last)
        return max(first.time for [first] in self.wait_steps(1, joined_after=began)) - began

    def take_turn(self):
        """Let the job make one turn's steps, and return the time of all but the first."""
        began = time.monotonic()
        with (self.folder / "turns").open("wb") as turns:
            turns.write(bytes(RANKS))
        by_rank = self.wait_steps(TURN_STEPS, after=began)
        self.steps.clear()
        return statistics.mean(steps[-1].time - steps[0].time for steps in by_rank)

    def print_logs(self):
        for process in self._processes:
            process.print_log()

    def close(self):
        self._log.close()
        running = [each for each in self._processes if each.popen.poll() is None]
        for process in running:
            os.killpg(process.pid, signal.SIGSTOP)  # or it would replace what is killed below
        for pid in [pid for process in running for pid in family(process.pid)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for process in running:
            process.popen.wait()


@contextlib.contextmanager
def training_job(cluster):
    with (
        tempfile.TemporaryDirectory(prefix="ftbus-", dir="/dev/shm") as folder,
        private_network() as inside,
        contextlib.closing(TrainingJob(cluster, Path(folder), inside)) as job,
    ):
        yield job


def wait_for(find, limit_s):
    """The ranks time their own steps, so this looks seldom, and leaves them the cores."""
    deadline = time.monotonic() + limit_s
    while not (found := find()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.05)
    return found


def chip_of(wrapper):
    return ("n0", wrapper) if wrapper < RANKS else ("n1", wrapper - RANKS)


# The failures.


def kill(job, step):
    os.kill(step.pid, signal.SIGKILL)


def stop(job, step):
    os.kill(step.pid, signal.SIGSTOP)


def hang(job, step):
    os.kill(step.pid, signal.SIGUSR2)


def fail_chip(job, step):
    node, device = chip_of(step.wrapper)
    job.cluster.hardware(node).raise_fault(device, FATAL)


# The systems. Each starts a job that can survive the given failures.


def ftbus_in_place(job, failures):
    program = (TORCH / "python", PROGRAMS / "with_ftbus.py", "ddp", HANG_TIMEOUT_S)
    job.start_ranks(*RECOVER, *program, standbys=failures.count(fail_chip))


def peer(python, name, tuning):
    def start(job, failures):
        program = PROGRAMS / f"with_{name}.py"
        job.start(python, program, tuning, len(failures), workers=RANKS + len(failures))

    return start


def torchrun(*wrapper):
    def start(job, failures):
        flags = (
            f"--nnodes 1 --nproc-per-node {RANKS} --max-restarts {0 if wrapper else len(failures)} "
            "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:29400 --local-addr 127.0.0.1 --no-python"
        )
        job.start(
            *(TORCH / "python", "-m", "torch.distributed.run", *flags.split(), *wrapper),
            *(TORCH / "python", PROGRAMS / "plain.py", "checkpointed"),
            workers=RANKS,
            FTBUS_URL=job.cluster.node_url("n0"),
            ASCEND_RT_VISIBLE_DEVICES=",".join(map(str, range(RANKS))),
            TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1,  # or a restarted rank may dial a dead address
        )

    return start


def measure(start, failures):
    """Return the samples of each failure. After an unfinished one, one more job takes the rest."""
    samples, left = {fail: [] for fail in failures}, list(failures)
    for _ in range(2):
        with cluster_of("n0", "n1") as cluster, training_job(cluster) as job:
            start(job, left)
            try:
                job.wait_ready()
                while left:
                    samples[left[0]].append(job.sample(left[0]))
                    left.pop(0)
            except TimeoutError:
                samples[left.pop(0)].append(math.inf)
                if "BENCH_LOGS" in os.environ:
                    job.print_logs()
        if not left:
            break
    return samples


def median_of(samples):
    return statistics.median([each for each in samples if each < math.inf] or [math.nan])


def print_samples(title, samples, **verdict):
    finished = sorted(each for each in samples if each < math.inf)
    text = f"n={len(samples)}"
    if finished:
        text = f"median {median_of(samples):.2f} s, {finished[0]:.2f} to {finished[-1]:.2f}, {text}"
    if unfinished := len(samples) - len(finished):
        text += f", of which {unfinished} unfinished after {LIMIT_S:.0f} s"
    figure(title, text, **verdict)


def print_ratio(title, theirs, ours, target):
    ratio = median_of(theirs) / median_of(ours)
    met = ratio >= target and math.inf not in ours
    figure(f"  {title}", f"{ratio:.1f} times faster", target=f"{target} times", met=met)


def measure_in_place():
    failures = [kill] * SAMPLES + [stop, hang] * SLOW_SAMPLES + [fail_chip] * SAMPLES
    ours = measure(ftbus_in_place, failures)
    print_samples("ftbus in place, from a kill", ours[kill])
    print_samples("ftbus in place, from a chip's fault", ours[fail_chip])
    for what, fail in (("a stopped process", stop), ("a hang in the program", hang)):
        most_s = HANG_TIMEOUT_S + 0.5
        met = median_of(ours[fail]) <= most_s and math.inf not in ours[fail]
        title = f"ftbus in place, from {what} ({HANG_TIMEOUT_S} s time-out)"
        print_samples(title, ours[fail], target=f"{most_s} s", met=met)
    for name, python in (("torchft", TORCHFT / "python"), ("NVRx", TORCH / "python")):
        if not python.exists():
            figure(name, "not measured: run benchmarks/peers.sh")
            continue
        for tuning, count, target in (("default", SLOW_SAMPLES, 8), ("tuned", SAMPLES, 3)):
            theirs = measure(peer(python, name.lower(), tuning), [kill] * count)[kill]
            print_samples(f"{name}, {tuning}, from a kill", theirs)
            print_ratio("ftbus, from a kill", theirs, ours[kill], target)
            print_ratio("ftbus, from a chip's fault", theirs, ours[fail_chip], target)


def measure_warm_restart():
    ours = measure(torchrun(*RECOVER), [kill] * SAMPLES)[kill]
    print_samples("ftbus's warm restart, from a kill", ours)
    theirs = measure(torchrun(), [kill] * SLOW_SAMPLES)[kill]
    print_samples("torchrun's restart, from a kill", theirs)
    print_ratio("ftbus", theirs, ours, 10)


def take_turns(kind, plain_kinds):
    """Return the times of each round's turns: ftbus's first, and then the plain programs'."""
    commands = [(*RECOVER, TORCH / "python", PROGRAMS / "with_ftbus.py", kind, START_S)]
    commands += [(TORCH / "python", PROGRAMS / "plain.py", each) for each in plain_kinds]
    with cluster_of("n0") as cluster, contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(training_job(cluster)) for _ in commands]
        for job, command in zip(jobs, commands, strict=True):
            os.mkfifo(job.folder / "turns")
            stack.enter_context((job.folder / "turns").open("r+b", buffering=0))  # keeps it open
            job.variables["BENCH_TURN_STEPS"] = str(TURN_STEPS)
            job.start_ranks(*command)
        for job in jobs:
            job.wait_ready()
        for job in jobs * 3:
            job.take_turn()
        rounds, end = [], time.monotonic() + TURNS_S * len(jobs) / 2
        while time.monotonic() < end or len(rounds) < 2:
            times = {job: job.take_turn() for job in random.sample(jobs, len(jobs))}
            rounds.append([times[job] for job in jobs])
    return rounds


def print_step_cost(title, pairs, most_percent):
    """The interval is that of the median, at 95%, from the order of the pairs alone."""
    percents = sorted(100 * (ours / plain - 1) for ours, plain in pairs)
    outside = max(0, math.floor(len(percents) / 2 - math.sqrt(len(percents))))
    median, low, high = statistics.median(percents), percents[outside], percents[-1 - outside]
    step_ms = 1000 * statistics.median(plain for _, plain in pairs) / (TURN_STEPS - 1)
    figure(
        f"a healthy step, {title}",
        f"{median:+.1f}% ({low:+.1f} to {high:+.1f}) of {step_ms:.0f} ms, n={len(pairs)}",
        target=f"under {most_percent}%",
        met=median < most_percent,
    )


def measure_healthy_steps():
    rounds = take_turns("ddp", ["ddp", "tuned-ddp"])
    print_step_cost("replicated, over DDP", [(ours, ddp) for ours, ddp, _ in rounds], 2)
    pairs = [(ours, tuned) for ours, _, tuned in rounds]
    print_step_cost("replicated, over DDP with the same options", pairs, 2)
    print_step_cost("sharded, over FSDP2", take_turns("fsdp", ["fsdp"]), 10)


def run() -> None:
    heading(f"Recovery of a training job of {RANKS} ranks")
    if not (TORCH / "python").exists():
        figure("recovery", "not measured: run benchmarks/peers.sh")
        return
    measure_in_place()
    measure_warm_restart()
    measure_healthy_steps()
