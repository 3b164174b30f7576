"""The [remedies] table of a health file. Its commands are run by `node/remedies/`."""

from ftbus_agents.host.values import CommandLine, Duration, SettingsTable


class RemedySettings(SettingsTable):
    """Holds the commands that mend and test this node. None has a default, or is ever published."""

    reboot: CommandLine | None = None
    burn_in: tuple[CommandLine, ...] = ()  # run in order, and each must exit with 0
    burn_in_timeout: Duration = 1800.0  # for all of them together
    # How long the sources get, after a boot, to find that a fault is still there or is back.
    # None: a minute, or a second on a simulated node.
    settle: Duration | None = None
