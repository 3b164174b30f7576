import signal

import httpx2

from tests.support.waiting import PATIENCE_S, until_blocking


def test_the_demo_serves_a_fleet_in_racks_with_jobs_and_a_page_until_ctrl_c(cluster):
    demo = cluster.start("demo", "--web")
    _, url, token = demo.wait_for(r"(Open (\S+)/login#token=(\S+))\n", 2 * PATIENCE_S).groups()

    def get(path):
        headers = {"Authorization": f"Bearer {token}"}
        return httpx2.get(url + path, headers=headers, timeout=PATIENCE_S, trust_env=False).json()

    until_blocking(lambda: (status := get("/api/status")).get("pages") and status["jobs"])
    assert [each["labels"]["rack"] for each in get("/api/nodes")] == ["r1"] * 4 + ["r2"] * 4
    report = get("/api/report?month=last")
    assert report["no_data"] == [] and report["figures"]["worst_chips"][0]["die_id"]
    assert demo.stop(signal.SIGINT) == 0, demo.output
