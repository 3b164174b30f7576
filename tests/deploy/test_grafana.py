"""deploy/grafana. test_compose.py checks that the manual's metrics are the daemons' own."""

import json
import re
import subprocess

from tests.support.needs import ROOT, program

PANELS = json.loads((ROOT / "deploy/grafana/ftbus.json").read_text())["panels"]
TARGETS = [target for panel in PANELS for target in panel.get("targets", ())]


def test_each_query_parses(tmp_path):
    rules = [{"record": f"query{at}", "expr": each["expr"]} for at, each in enumerate(TARGETS)]
    (path := tmp_path / "rules.json").write_text(
        json.dumps({"groups": [{"name": "dashboard", "rules": rules}]})
    )
    done = subprocess.run([program("promtool"), "check", "rules", path], capture_output=True)
    assert f"SUCCESS: {len(TARGETS)} rules" in done.stdout.decode(), done.stderr


def test_each_query_names_one_metric_that_exists_and_only_its_labels():
    manual = re.findall(
        r"`(ftbus_\w+)(?:{(.*?)})?`", (ROOT / "docs/reference/metrics.md").read_text()
    )
    labels = {}
    for name, listed in manual:
        labels.setdefault(name, {"instance", "le"}).update(re.findall(r"\w+", listed))
    for target in TARGETS:
        [name] = re.findall(r"ftbus_\w+", target["expr"])
        used = re.findall(r"by \((.*?)\)|{{(.*?)}}", target["expr"] + target["legendFormat"])
        assert set(re.findall(r"\w+", str(used))) <= labels[name.removesuffix("_bucket")], target
