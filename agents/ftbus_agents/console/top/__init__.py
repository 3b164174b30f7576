"""`ftbus top`: a live view of the fleet, built on Textual.

- `app.py` is the application. It runs one `Feed`, and shows the first screen.
- `feed.py` follows the bus, and keeps the fleet's summary and the latest events up to date.
- `screens.py` has the three screens, which redraw from the feed a few times a second.
- `cells.py` says how one node, chip or event looks, and `grid.py` is the widget that lists them.
"""
