"""The commands that this package adds to `ftbus`."""

from ftbus.cli.commands import Command

COMMANDS = {
    "demo": Command(
        "ftbus_agents.drills.commands:demo", "Watch the whole loop, on simulated chips."
    ),
    "backtest": Command(
        "ftbus_agents.drills.backtest.commands:backtest", "Try settings on a history of faults."
    ),
    "agent": Command("ftbus_agents.node.commands:agent", "Run a node's agent.", daemon=True),
    "reset-controller": Command(
        "ftbus_agents.repair.commands:reset_controller", "Run the reset controller.", daemon=True
    ),
    "scheduler": Command(
        "ftbus_agents.scheduler.commands:scheduler", "Run the scheduler.", daemon=True
    ),
    "mqtt-bridge": Command(
        "ftbus_agents.gateways.mqtt.commands:mqtt_bridge",
        "Run the bridge to an MQTT server.",
        daemon=True,
    ),
    "notify": Command(
        "ftbus_agents.gateways.notify.commands:notify",
        "Send pages to a webhook, Alertmanager, chat or mail.",
        daemon=True,
    ),
    "status": Command(
        "ftbus_agents.console.commands:status", "Show the fleet on one screen, worst first."
    ),
    "top": Command("ftbus_agents.console.commands:top", "Watch the fleet live."),
    "web": Command("ftbus_agents.web.commands:web", "Show the fleet in a browser.", daemon=True),
    "doctor": Command(
        "ftbus_agents.console.doctor.commands:doctor", "Check this host and its way to the bus."
    ),
    "explain": Command(
        "ftbus_agents.console.commands:explain", "Tell an incident, from fault to cure."
    ),
    "report": Command(
        "ftbus_agents.console.report.commands:report", "Report on a month, or any other period."
    ),
    "job": Command("ftbus_agents.scheduler.job_commands:job", "Submit and manage built-in jobs."),
    "node": Command(
        "ftbus_agents.console.operator.node_commands:node",
        "List, hold, drain, repair or release nodes.",
    ),
    "automation": Command(
        "ftbus_agents.console.operator.automation_commands:automation",
        "Pause or resume automatic action.",
    ),
    "silence": Command(
        "ftbus_agents.console.operator.silence_commands:silence",
        "Stop the pages for some faults, for a time.",
    ),
    "policy": Command(
        "ftbus_agents.npu.commands:policy", "Check, compare or export a fault policy."
    ),
    "health": Command(
        "ftbus_agents.host.commands:health", "Check a health file, or try it on a saved log."
    ),
    "rank-table": Command("ftbus_agents.npu.commands:rank_table", "Show what a rank table says."),
    "inject": Command("ftbus_agents.node.inject:inject", "Raise a fault on a simulated node."),
}
