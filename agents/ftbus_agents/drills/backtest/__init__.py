"""`ftbus backtest`: replays a fault history through the real decision code, on a virtual clock.

    history + assumptions ──► scenario ──┐
                         configuration ──┴► replay ──► result ──► terminal, JSON, page

`commands.py` runs these steps for two configurations.

- The input: `reading.py` reads a trace or an export into a `FaultHistory` (`history.py`), with
  the help of `kinds.py`, and `scenario.py` fills in what that does not say. `configuration.py`
  reads the daemons' settings.
- The replay: `replay.py` wires the parts together, over the bus and the clock of `simulation.py`.
  Only what ftbus does not own is simulated: chips (`node.py`), the rest of a node (`machine.py`),
  the jobs (`workload.py`), the cluster manager (`schedulers.py`, sped up by `focus.py` and
  `room.py`) and the people (`operators.py`). `accounting.py` counts what is lost.
- The output: `report.py` sets the two results side by side, and `statements.py` says what was
  assumed. `page.py` renders both as HTML.
"""
