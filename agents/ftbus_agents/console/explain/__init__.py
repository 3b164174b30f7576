"""`ftbus explain`: tells one incident from the log, with its cost and what to do about it.

- `search.py` reads the events that may belong to the incident. It is the only file with I/O.
- `ftbus.incidents` groups events into incidents, works out the chip-hours lost, and finds the
  pages that an incident shares with other nodes.
- `report.py` picks the incident that was asked for, and builds its `IncidentReport`. It learns
  from `advice.py` why automation stopped and how to undo it.
  `recoveries.py` tells what a job under `--recover` did about it.
- `text.py` lays the report out for a terminal. With `--json`, the report is printed as it is, so
  the names of its fields are public.
"""
