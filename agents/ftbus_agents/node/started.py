from ftbus.cli.systemd import notify_started
from ftbus_agents.node.node import Node


class Started:
    """Parts run once the driver has been opened, so a missing library fails `systemctl start`."""

    def __init__(self, _: Node) -> None:
        pass

    async def run(self) -> None:
        notify_started()
