"""`ftbus scheduler`: its flags, and the choice of a back end."""

from enum import StrEnum
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

import ftbus
from ftbus.cli.options import CredentialsFile, Url, option, time_option
from ftbus.cli.serving import MetricsAddress
from ftbus_agents.control.commands import serve_controller
from ftbus_agents.fleet.selector import parse_selector
from ftbus_agents.scheduler.backend import Backend
from ftbus_agents.scheduler.builtin.accounting import ONE_QUEUE
from ftbus_agents.scheduler.builtin.queuefile import read_queues
from ftbus_agents.scheduler.core.reconcile import SchedulerSettings
from ftbus_agents.scheduler.driver import run_backend, run_builtin
from ftbus_agents.scheduler.kubernetes.mindcluster.formats import Version
from ftbus_agents.scheduler.metrics import JobMetrics
from ftbus_agents.scheduler.slurm.backend import SlurmBackend, SlurmSettings


class BackendName(StrEnum):
    BUILTIN = "builtin"
    SLURM = "slurm"
    KUBERNETES = "kubernetes"


def scheduler(
    backend: Annotated[BackendName, typer.Option(help="What runs the jobs.")] = BackendName.BUILTIN,
    act: Annotated[
        bool,
        typer.Option("--act", help="Hold nodes and move jobs. The built-in back end always does."),
    ] = False,
    only: Annotated[
        str | None, option("SELECTOR", "Act only on these nodes: rack=r7, or n[001-016].")
    ] = None,
    evacuation_timeout: Annotated[
        float, time_option("How long a job that must leave gets to checkpoint.")
    ] = 300.0,
    slurm_gres: Annotated[
        str, option("NAME", "Slurm: the GRES that stands for the chips.")
    ] = "npu",
    slurm_poll: Annotated[float, time_option("Slurm: how often to read its nodes and jobs.")] = 5.0,
    slurm_cancel: Annotated[
        bool,
        typer.Option(
            "--slurm-cancel", help="Slurm: cancel a job that must move but cannot be requeued."
        ),
    ] = False,
    queues: Annotated[
        Path | None, option("FILE", "The built-in back end's queues. Default: only one.")
    ] = None,
    kubeconfig: Annotated[
        Path | None,
        option(
            "FILE",
            "Kubernetes: the cluster. By default $KUBECONFIG, the pod's own, ~/.kube/config.",
        ),
    ] = None,
    mindcluster: Annotated[
        Version | None,
        typer.Option(help="Kubernetes: with --act, write the ConfigMaps of this MindCluster."),
    ] = None,
    metrics: MetricsAddress = None,
    url: Url = None,
    credentials: CredentialsFile = None,
) -> None:
    """Run the scheduler: hold faulty chips, move the jobs on them, and drain groups for resets.

    Example: ftbus scheduler --backend slurm --act --only rack=r7
    """
    settings = SchedulerSettings(
        act=act or backend is BackendName.BUILTIN,
        only=parse_selector(only),
        evacuation_s=evacuation_timeout,
    )
    slurm = SlurmSettings(slurm_gres, slurm_poll, slurm_cancel)
    if queues is not None and backend is not BackendName.BUILTIN:
        raise ftbus.InvalidInput(f"--queues is for the built-in back end; {backend} has its own")
    if backend is BackendName.BUILTIN:
        shares = ONE_QUEUE if queues is None else read_queues(queues)
        work = partial(run_builtin, settings=settings, queues=shares)
    elif backend is BackendName.SLURM:
        work = partial(run_backend, backend=SlurmBackend(slurm), settings=settings)
    else:
        kubernetes = _kubernetes(kubeconfig, mindcluster, settings)
        work = partial(run_backend, backend=kubernetes, settings=settings)
    serve_controller(
        "scheduler", work, JobMetrics, metrics=metrics, url=url, credentials=credentials
    )


def _kubernetes(
    kubeconfig: Path | None, version: Version | None, settings: SchedulerSettings
) -> Backend:
    if find_spec("lightkube") is None:
        raise ftbus.BusError(
            "--backend kubernetes needs lightkube: pip install 'ftbus[kubernetes]'"
        )
    from ftbus_agents.scheduler.kubernetes.api import open_client
    from ftbus_agents.scheduler.kubernetes.backend import KubernetesBackend

    return KubernetesBackend(open_client(kubeconfig), settings, version)
