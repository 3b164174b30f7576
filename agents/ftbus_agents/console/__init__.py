"""The commands with which people look at the fleet and steer it.

Only those in `operator/` change anything. All of them read the fleet through `fleet/`, and its
trouble through `ftbus.health`.

- `commands.py` has `status`, `top` and `explain`.
- `summary.py` sums the fleet up, worst first. `overview.py` prints that for `status`, and `top/`
  shows it live. `broker.py` asks the broker about itself, for the same summary. `census.py`
  reads the fleet for `status`, and only counts the nodes that have nothing wrong.
- `explain/` tells one incident from the log.
- `report/` gives the figures of a month. `charts.py` draws its charts, and the backtest's.
- `doctor/` checks one host.
- `operator/` has `ftbus node`, `ftbus automation` and `ftbus silence`.
- `phrases.py` puts an event into a few words, for all of the above. A new kind of event that
  people should see gets its words there, unless it is a problem, which already has them.
"""
