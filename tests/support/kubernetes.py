"""A real kube-apiserver and etcd on loopback. There is no kubelet: the test plays its part.

    with running_kubernetes(folder) as rig:
        rig.kubectl("apply", "-f", manifest)

Nothing here reads $KUBECONFIG or ~/.kube: every client is given one of the rig's own files.
FTBUS_TEST_KUBE_APISERVER names another kube-apiserver program, to try the tests on its version.
"""

import contextlib
import json
import os
import random
import re
import secrets
import socket
import subprocess
from pathlib import Path

from lightkube import ApiError, Client, KubeConfig
from lightkube.resources.core_v1 import Node, Pod

from tests.support.cluster import Process
from tests.support.needs import program
from tests.support.waiting import PATIENCE_S, until_blocking

_READY = [{"type": "Ready", "status": "True"}]


def _free_ports(count):
    """From below the ephemeral range, so that no connection takes one during a restart."""
    ports = set()
    while len(ports) < count:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", random.SystemRandom().randrange(20000, 32000)))
            ports.add(probe.getsockname()[1])
    return ports


@contextlib.contextmanager
def running_kubernetes(folder, api_server=None):
    with contextlib.closing(Kubernetes(folder, api_server)) as rig:
        rig.start()
        yield rig


class Kubernetes:
    def __init__(self, folder, api_server=None):
        self.folder = folder
        self._api_program = str(api_server or os.environ.get("FTBUS_TEST_KUBE_APISERVER", ""))
        self._processes = []
        self._environment = {"PATH": os.environ["PATH"], "HOME": str(folder)}
        self._store, self._peer, self._port = _free_ports(3)
        self._token = secrets.token_hex(16)
        self.kubeconfig = self._write_kubeconfig("admin", self._token)

    def _spawn(self, name, *flags):
        command, log = [program(name), *flags], self.folder / f"{Path(name).name}.log"
        self._processes.append(Process(command, log, self._environment))
        return self._processes[-1]

    def _run(self, name, *arguments, input=None, check=True):
        done = subprocess.run(
            [program(name), *map(str, arguments)],
            env=self._environment,
            input=input,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        assert done.returncode == 0 or not check, done.stderr
        return done

    def start(self):
        key, tokens = self.folder / "accounts.key", self.folder / "tokens.csv"
        self._run("openssl", "genrsa", "-out", key, "2048")
        tokens.write_text(f"{self._token},admin,1,system:masters\n")
        store, peer = f"http://127.0.0.1:{self._store}", f"http://127.0.0.1:{self._peer}"
        self._spawn(
            "etcd",
            f"--data-dir={self.folder}/etcd",
            f"--listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        name = self._api_program or "kube-apiserver"
        self.api_server = self._spawn(
            name,
            # Up to 1.19 it would also serve plain HTTP, on a fixed port.
            *(["--insecure-port=0"] if self._api_program and self._is_before_1_20() else []),
            f"--etcd-servers={store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self._port}",
            f"--cert-dir={self.folder}/certs",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=127.1.0.0/24",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            "--allow-privileged",  # as kubeadm sets it up
            f"--service-account-issuer=https://127.0.0.1:{self._port}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--watch-cache=false",  # the cache needs a newer etcd than conda-forge has
            # Both count on controllers that do not run here.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        )
        self.wait_until_ready()
        self.admin = Client(KubeConfig.from_file(self.kubeconfig), trust_env=False)

    def _is_before_1_20(self):
        version = self._run(self._api_program, "--version").stdout
        return int(re.search(r"v1\.([0-9]+)", version)[1]) < 20

    def wait_until_ready(self):
        self.api_server.wait_for("Serving securely")
        for path in ("/readyz", "/api/v1/namespaces/default"):
            until_blocking(lambda at=path: self.kubectl("get", "--raw", at, check=False).stdout)

    def close(self):
        if hasattr(self, "admin"):
            self.admin.close()
        for process in reversed(self._processes):
            process.kill_group()

    def kubectl(self, *arguments, **options):
        """As the administrator."""
        return self._run("kubectl", "--kubeconfig", self.kubeconfig, *arguments, **options)

    def kubeconfig_of(self, namespace, account):
        """A file with which a client has only that service account's rights."""
        token = self.kubectl("create", "token", account, "-n", namespace).stdout.strip()
        return self._write_kubeconfig(account, token)

    def _write_kubeconfig(self, user, token):
        server = {
            "server": f"https://127.0.0.1:{self._port}",
            "certificate-authority": f"{self.folder}/certs/apiserver.crt",
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "rig",
            "clusters": [{"name": "rig", "cluster": server}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "rig", "context": {"cluster": "rig", "user": user}}],
        }
        path = self.folder / f"{user}.kubeconfig"
        path.write_text(json.dumps(config))
        return path

    @contextlib.contextmanager
    def controllers(self, *names):
        """Runs the real kube-scheduler, and the named controllers, such as job-controller."""
        flags = (f"--kubeconfig={self.kubeconfig}", "--secure-port=0", "--leader-elect=false")
        with contextlib.ExitStack() as stack:
            stack.callback(self._spawn("kube-scheduler", *flags).kill_group)
            chosen = f"--controllers={','.join(names)}"
            stack.callback(self._spawn("kube-controller-manager", *flags, chosen).kill_group)
            yield

    def forget_history(self):
        """Compacts etcd, so that a watch from any earlier version has expired."""
        etcd = ("etcdctl", f"--endpoints=127.0.0.1:{self._store}")
        answer = json.loads(self._run(*etcd, "put", "now", "", "--write-out=json").stdout)
        self._run(*etcd, "compact", answer["header"]["revision"])

    def add_node(self, name, **spec):
        room = {"pods": "100", "cpu": "8", "memory": "8Gi", "huawei.com/Ascend910": "8"}
        status = {"conditions": _READY, "capacity": room, "allocatable": room}
        self.admin.create(
            Node.from_dict({"metadata": {"name": name}, "spec": spec, "status": status})
        )

    def run_pod(self, name, namespace="default"):
        """Reports it as running. A disruption budget does not cover a pod before that."""
        status = {"status": {"phase": "Running", "conditions": _READY}}
        self.admin.patch(Pod.Status, name, status, namespace=namespace)

    def remove_pod(self, name, namespace="default"):
        """Reports that its containers are gone. Until then, an evicted pod is terminating."""
        with contextlib.suppress(ApiError):
            self.admin.delete(Pod, name, namespace=namespace, grace_period=0)
