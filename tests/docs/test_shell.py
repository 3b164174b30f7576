"""Follows each page's shell examples, in order, as a reader would. not_run.py has the exceptions.

A block is saved first if the sentence before it ends with: as `NAME`:
"""

import json

import pytest

from tests.docs import not_run
from tests.docs.host import private_host
from tests.docs.pages import PAGES, blocks, commands
from tests.slurm.rig import running_slurm
from tests.support.kubernetes import Kubernetes
from tests.support.needs import program
from tests.support.netns import private_network
from tests.workload.rig import environment

BROKER = "ftbus serve --listen tcp://0.0.0.0:7420 --data /var/lib/ftbus"
SETTINGS = "/etc/ftbus/ftbus.toml", 'url = "ipc:///var/lib/ftbus/broker.sock"'


def follow(host, page):
    for name in NEEDS.get(page, ()):
        program(name)
    for block in blocks(page):
        if block.file:
            host.write(block.file, block.text)
    for command in filter(not_run.is_run, commands(page)):
        host.follow(command)
    host.check_terminals()


# What a page takes for granted.


def a_broker(host):
    host.write(*SETTINGS)
    host.type(BROKER)


def a_node(host):
    a_broker(host)
    host.type("ftbus agent --node n1 --label rack=r1")


def a_scheduled_node(host):
    a_node(host)
    host.type("ftbus scheduler")


def a_user_for_jobs(host):
    """Root under another name, since the tests' Python may be in a folder that only root enters."""
    host.type("echo train:x:0:0::/:/bin/sh >> /etc/passwd")


def a_fault(host):
    a_node(host)
    host.type("ftbus inject n1 3 80E18005")


def a_job_that_was_hit(host):
    a_node(host)
    host.type("ftbus run --job llama --device 3 -- sleep 600", "ftbus inject n1 3 80E18005")


def an_isolated_chip(host):
    a_broker(host)
    host.write("site/overlay.toml", '[levels]\n81078605 = "PreSeparateNPU"\n')
    host.write("health.toml", '[remedies]\nburn_in = [["true"]]\n')
    host.cluster.environment["FTBUS_AGENT_POLL"] = "0.2s"  # a burn-in ends with one more reading
    host.type(
        "ftbus agent --node n1 --label rack=r1 --policy site --health health.toml",
        "ftbus scheduler",
        "ftbus reset-controller --act --remedies reset,reboot --budget 1 --cool-down 0",
        "ftbus inject n1 3 80C98001 --survives reboot",
    )


def mpi(host):
    a_node(host)
    host.install("mpiexec", f'exec {environment("mpich")}/mpiexec "$@"')
    host.write("train", "#!/bin/sh\n").chmod(0o755)


def mosquitto(host):
    a_broker(host)
    host.cluster.spawn(*host.enter, program("mosquitto")).wait_for("running")


GIVEN = {
    "backtest": a_fault,
    "backup": a_broker,
    "bare-metal": a_user_for_jobs,
    "console": a_job_that_was_hit,
    "health": a_broker,
    "mqtt": mosquitto,
    "notify": a_broker,
    "operations": a_scheduled_node,
    "repairs": a_broker,
    "recovery": a_node,
    "report": a_fault,
    "runbooks": an_isolated_chip,
    "scheduler": a_scheduled_node,
    "security": a_broker,
    "spares": a_broker,
    "web": a_broker,
    "workloads": mpi,
}
NEEDS = {
    "console": ["jq"],
    "libftb": ["cc", "pkg-config"],
    "reference/metrics": ["curl"],
    "mqtt": ["mosquitto_pub", "mosquitto_sub"],
    "web": ["curl", "openssl"],
}
MARKS = {
    "libftb": pytest.mark.cc,
    "mqtt": pytest.mark.mqtt,
    "runbooks": pytest.mark.timeout(600),
    "workloads": pytest.mark.mpi,
}


@pytest.fixture
def host(cluster):
    with private_network() as network, private_host(cluster, network) as host:
        yield host


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=MARKS.get(page, ()))
        for page in PAGES
        if page not in ("slurm", "kubernetes", "kubernetes-jobs", *not_run.PAGES)
        and any(map(not_run.is_run, commands(page)))
    ],
)
def test_a_reader_can_follow_the_page(host, page):
    if page in GIVEN:
        GIVEN[page](host)
    follow(host, page)


@pytest.mark.slurm
@pytest.mark.xdist_group("slurm")
def test_a_reader_can_follow_the_slurm_guide(cluster):
    with running_slurm() as slurm, private_host(cluster, slurm.inside) as host:
        cluster.environment["SLURM_CONF"] = slurm.inside[-1].partition("=")[2]
        # slurmd is outside the host's mounts, so its jobs are told the way to the node socket.
        node_socket = f"ipc://{host.root}/run/ftbus/agent.sock"
        host.install("sbatch", f'FTBUS_URL={node_socket} exec {program("sbatch")} "$@"')
        host.write("train.py", "import os; os.execlp('sleep', 'sleep', '600')")
        try:
            follow(host, "slurm")
        finally:
            slurm.run_blocking("scancel", "--user=root")


class KubernetesOn(Kubernetes):
    def __init__(self, host):
        super().__init__(host.cluster.folder)
        self.host = host

    def _spawn(self, name, *flags):
        return self.host.cluster.spawn(*self.host.enter, program(name), *flags)

    def _run(self, name, *arguments, **options):
        return super()._run(*self.host.enter, program(name), *arguments, **options)


# With no kubelet, the host plays the broker's pod, with a /tmp of its own.
KUBECTL = """
[ "$2" = exec ] || exec {kubectl} "$@"
shift 4
exec "${{@/#\\/tmp/$HOME/pod}}"
"""


@pytest.mark.kubernetes
@pytest.mark.xdist_group("kubernetes")
def test_a_reader_can_follow_the_kubernetes_guide(host):
    rig = KubernetesOn(host)
    rig.start()
    nodes = [{"apiVersion": "v1", "kind": "Node", "metadata": {"name": n}} for n in ("n1", "n2")]
    rig.kubectl("create", "-f-", input="".join(map(json.dumps, nodes)))
    host.cluster.environment["KUBECONFIG"] = str(rig.kubeconfig)
    host.install("kubectl", KUBECTL.format(kubectl=program("kubectl")))
    a_node(host)
    follow(host, "kubernetes")
    follow(host, "kubernetes-jobs")
