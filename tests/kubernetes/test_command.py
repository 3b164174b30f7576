"""What `ftbus scheduler --backend kubernetes` says when it cannot start. No server."""

import json
import subprocess
import sys

import pytest

from ftbus import InvalidInput
from ftbus_agents.scheduler.kubernetes.api import open_client


def kubeconfig(**changes):
    parts = {
        "current-context": "c",
        "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1"}}],
        "users": [{"name": "u", "user": {"token": "t"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
    }
    return json.dumps(parts | changes)


def test_without_lightkube_it_says_how_to_install_it(cluster):
    hidden = "import sys; sys.modules['lightkube'] = None; from ftbus.cli.main import main; main()"
    flags = ("--backend", "kubernetes", "--kubeconfig", cluster.folder / "absent")
    command = [sys.executable, "-c", hidden, "scheduler", *flags]
    done = subprocess.run(command, env=cluster.environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "pip install 'ftbus[kubernetes]'" in done.stderr and "Traceback" not in done.stderr


def test_a_missing_kubeconfig_is_a_wrong_call(cluster):
    done = cluster.run("scheduler", "--backend", "kubernetes", "--kubeconfig", cluster.folder / "k")
    assert done.returncode == 2 and "No such file" in done.stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a kubeconfig"),
        ("a: [", "expected"),
        ("{}", "'clusters' is missing"),
        (kubeconfig(**{"current-context": "gone"}), "'gone' not found"),
        (kubeconfig(users=[]), "'u' is missing"),
        (kubeconfig(clusters=[{"name": "c", "cluster": {}}]), "server"),
        (kubeconfig(clusters=None), "cannot use"),
    ],
)
def test_a_bad_kubeconfig_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "config").write_text(text)
    with pytest.raises(InvalidInput, match=cause):
        open_client(tmp_path / "config")


def test_a_kubeconfig_saved_by_powershell_is_read(tmp_path):
    (tmp_path / "config").write_text(kubeconfig() + "\r\n", encoding="utf-16")
    assert open_client(tmp_path / "config").config.cluster.server == "https://127.0.0.1:1"
