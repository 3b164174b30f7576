"""`ftbus report`: the figures of a period, from the broker's summaries of incidents.

- `period.py` reads the period that is asked for, and writes times with their zone.
- `fetch.py` gets the summaries. It and `commands.py` are the only files with I/O.
- `figures.py` works out the `FleetReport`. That is what `--json` prints, so its fields are public.
- `layout.py` puts the report into words and tables. `text.py` shows those in a terminal, and
  `page.py` as HTML with `report.css`, for a file and for `ftbus web`.
- `spreadsheet.py` writes the CSV.
"""
