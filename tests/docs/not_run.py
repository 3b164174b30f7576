"""The examples that no test runs, and why. Every other example in the manual is run."""

import re

# Their `ftbus` commands are still given to the real parser.
PAGES = {
    "reference/cli": "each example stands alone, and needs a cluster in its own state",
    "cluster": "needs three NATS hosts; tests/cluster runs the same commands",
    "recovery-in-place": "needs PyTorch, which starts slowly; tests/recovery runs each example",
    "reference/recovery": "its one command runs a test of tests/recovery",
}

COMMANDS = {
    r"^(\S*/)?pip |^python3(.11)? -m venv |^\. .venv/": "installing needs a package index",
    r"^make |^benchmarks/": "installs packages, and then runs the demo, the tests or benchmarks",
    r"^docker ": "no Docker engine; tests/deploy/test_compose.py runs the services as processes",
    r"^mosquitto_sub -h 127.0.0.1 ": "reads from the Compose stack",
    r"^ftbus mqtt-bridge .* mqtts://": "names a site's server; tests/mqtt/test_security.py has TLS",
    r"^ftbus web .* --tls-cert ": "names a site's certificate; tests/web/test_api.py has TLS",
    r"^systemctl ": "no running systemd; tests/deploy/test_units.py verifies the units",
    r"^kubectl .* rollout status ": "no kubelet, so no pod ever becomes ready",
    r"(torchrun|^srun) .* ftbus run --recover ": "tests/restart/test_torchrun.py runs its like",
    r"^srun .* torchrun ": "PyTorch starts slowly; tests/workload/test_torch.py runs it so",
}

# Blocks with no language are pictures, or output.
LANGUAGES = {
    "ini": "lines for a site's slurm.conf and gres.conf; tests/slurm/rig.py has their like",
}


def is_run(command):
    return not any(re.search(pattern, command.line) for pattern in COMMANDS)
