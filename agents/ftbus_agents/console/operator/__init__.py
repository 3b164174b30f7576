"""The commands with which an operator steers: `ftbus node`, `ftbus automation` and `ftbus silence`.

- Each `*_commands.py` has commands. A command opens a connection with `session.py`, publishes
  events, and may wait for the agents and the scheduler to follow them.
- `actions.py` drafts those events. The backtest's simulated operators use it too.
- `releases.py` works out what each form of `node release` ends, and `drains.py` what a drain still
  waits for. `repair_requests.py` follows a request for a reset, a reboot or a burn-in.
- `nodes.py` sums up one node, for `node list`, `status` and `top`.
"""
