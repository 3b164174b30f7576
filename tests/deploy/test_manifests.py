"""deploy/kubernetes, as the real API server takes it. No pod runs."""

import base64
import functools
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.deploy.probes import parsed
from tests.support.kubernetes import running_kubernetes
from tests.support.needs import ROOT, program

pytestmark = [pytest.mark.kubernetes, pytest.mark.xdist_group("kubernetes")]

DEPLOY = ROOT / "deploy"
FIELDS = {"spec.nodeName": "n1", "status.podIP": "fd00::1"}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with running_kubernetes(tmp_path_factory.mktemp("kubernetes")) as rig:
        rig.kubectl("apply", "-f", DEPLOY / "kubernetes/rbac.yaml")
        yield rig


def accepted(rig, *arguments):
    flags = ("--dry-run=server", "--validate=strict", "--warnings-as-errors", "-o", "json")
    return json.loads(rig.kubectl("apply", *flags, *arguments).stdout)


@functools.cache
def pods_of(rig, folder):
    items = accepted(rig, "-k", DEPLOY / folder)["items"]
    workloads = (each for each in items if "template" in each.get("spec", ()))
    return {each["metadata"]["name"]: each["spec"]["template"]["spec"] for each in workloads}


def settings_of(pod, monkeypatch):
    [container] = pod["containers"]
    arguments = container["args"]
    with monkeypatch.context() as patch:
        for each in container.get("env", ()):
            field = each.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
            value = each.get("value") or FIELDS.get(field, "nats://nats1:4222")
            patch.setenv(each["name"], value)
            arguments = [word.replace(f"$({each['name']})", value) for word in arguments]
        # A settings file is in a Secret, and so not on this machine.
        return parsed([each for each in arguments if not each.startswith("--config=")])


@pytest.mark.parametrize("folder", ["kubernetes", "kubernetes-cluster"])
def test_the_server_and_the_cli_accept_the_manifests(rig, folder, monkeypatch):
    pods = pods_of(rig, folder)
    assert len(pods) == 6
    for pod in pods.values():
        settings, [container] = settings_of(pod, monkeypatch), pod["containers"]
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        assert settings["metrics"].port == ports[container["livenessProbe"]["httpGet"]["port"]]
        assert not settings.get("act")
        mounts = [each["mountPath"] for each in container["volumeMounts"]]
        for path in filter(
            None, map(settings.get, ("credentials", "jetstream_credentials", "data", "token_file"))
        ):
            assert any(map(Path(path).is_relative_to, mounts)), path
    clustered = bool(settings_of(pods["ftbus-broker"], monkeypatch)["jetstream"])
    assert clustered == (folder == "kubernetes-cluster")
    assert pods["ftbus-scheduler"]["serviceAccountName"] == "ftbus-scheduler"


def test_all_but_the_agent_meet_the_restricted_pod_security_standard(rig):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    namespace = {"kind": "Namespace", "metadata": {"name": "restricted", "labels": labels}}
    rig.kubectl("apply", "-f-", input=json.dumps({"apiVersion": "v1", **namespace}))
    for name, spec in pods_of(rig, "kubernetes").items():
        if name == "ftbus-broker":
            claim = {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}
            spec = spec | {"volumes": [*spec["volumes"], claim]}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        flags = ("--dry-run=server", "-n", "restricted", "-f-")
        done = rig.kubectl("create", *flags, input=json.dumps(pod), check=False)
        if name == "ftbus-agent":
            assert "violates PodSecurity" in done.stderr
        else:
            assert done.returncode == 0, done.stderr


def test_an_agent_runs_on_a_held_node_and_can_reach_no_other_key(rig):
    agent = pods_of(rig, "kubernetes")["ftbus-agent"]
    assert agent["hostPID"]
    assert {"key": "ftbus/held", "operator": "Exists", "effect": "NoSchedule"} in agent[
        "tolerations"
    ]
    assert all("hostPath" in volume for volume in agent["volumes"])
    assert agent["automountServiceAccountToken"] is False


def test_the_driver_takes_the_agent_for_a_privileged_container(rig):
    pod = pods_of(rig, "kubernetes")["ftbus-agent"]
    [agent] = pod["containers"]
    assert agent["securityContext"] == {"privileged": True, "runAsUser": 0}
    assert pod.get("hostUsers", True)
    assert not [each for each in agent["volumeMounts"] if each["mountPath"].startswith("/sys")]


def test_the_agent_finds_the_hosts_health_file_and_its_mounts(rig):
    [agent] = pods_of(rig, "kubernetes")["ftbus-agent"]["containers"]
    assert "--health=/host/etc/ftbus/health.toml" in agent["args"]
    host = {"name": "host", "mountPath": "/host", "mountPropagation": "HostToContainer"}
    assert host in agent["volumeMounts"]


def test_each_key_goes_only_to_its_own_node(rig, tmp_path):
    keys = {"n1": b"first\n" * 40, "1234": b"second\n"}
    for node, key in {**keys, "unknown": b"third"}.items():
        (tmp_path / f"{node}.key").write_bytes(key)
    for node in keys:
        rig.add_node(node)
    path = f"{Path(program('kubectl')).parent}:{os.environ['PATH']}"
    files = [f"{node}.key" for node in (*keys, "unknown")]
    done = subprocess.run(
        [DEPLOY / "kubernetes/add-nodes.sh", "ftbus:test", *files],
        cwd=tmp_path,
        env={"PATH": path, "HOME": str(tmp_path), "KUBECONFIG": str(rig.kubeconfig)},
        capture_output=True,
        text=True,
    )
    items = json.loads(rig.kubectl("get", "jobs,secrets", "-n", "ftbus", "-ojson").stdout)

    assert done.returncode == 1 and '"unknown" not found' in done.stderr
    found = {(each["kind"], each["metadata"]["name"]): each for each in items["items"]}
    delivered = {}
    for job in (each for each in found.values() if each["kind"] == "Job"):
        pod = job["spec"]["template"]["spec"]
        secret = found["Secret", pod["volumes"][0]["secret"]["secretName"]]
        assert secret["metadata"]["ownerReferences"][0]["uid"] == job["metadata"]["uid"]
        delivered[pod["nodeName"]] = base64.b64decode(secret["data"]["node.key"])
    assert delivered == keys
    labelled = rig.kubectl("get", "nodes", "-l", "ftbus/agent=true", "-oname").stdout.split()
    assert sorted(labelled) == ["node/1234", "node/n1"]
