"""The commands with which an operator steers: `ftbus node` and `ftbus automation`.

- `node_commands.py` and `automation_commands.py` are the commands. Each opens a connection with
  `session.py`, publishes events, and may wait for the agents to follow them.
- `actions.py` drafts those events. The backtest's simulated operators use it too.
- `nodes.py` sums up one node, for `node list`, `status` and `top`.
"""
