"""An operator's commands on a virtual clock, and on a real broker in the test's own process."""

import asyncio
import json

from typer.testing import CliRunner

from ftbus import catalog
from ftbus.cli.app import app
from ftbus.events.event import Role
from ftbus_agents.console.operator import actions

operators, scheduling = catalog.operators, catalog.scheduling

HOUR = 3600.0


def publish(world, drafts):
    return [world.publish(draft, Role.OPERATOR) for draft in drafts]


def silence(world, *nodes, lasts_s=HOUR, **fields):
    rule = operators.SilenceRule(reason="known", lasts_s=lasts_s, **fields)
    return publish(world, actions.silencing(nodes or ["n1"], rule, "ana"))


class Terminal:
    """Types commands. They run in this process, which is much quicker than starting one."""

    def __init__(self, cluster, *connection):
        self._connection = [*map(str, connection)] or ["--url", cluster.url]

    def type(self, *arguments):
        """Return the result, whose `exception` is any error that the command raised."""
        return CliRunner().invoke(app, [*map(str, arguments), *self._connection])

    def says(self, *arguments):
        result = self.type(*arguments)
        assert result.exit_code == 0, (result.output, result.exception)
        return result.stdout

    def json(self, *arguments):
        return json.loads(self.says(*arguments, "--json"))

    async def in_thread(self, method, *arguments):
        """For a test whose own loop runs the agents."""
        return await asyncio.to_thread(getattr(self, method), *arguments)
