"""`ftbus web`: the console in a browser, and the same data as a JSON API.

One `Feed` follows the bus for all browsers. A browser holds no connection open: it asks for its
page again a few times a second, and is told that nothing has changed or is given the new page.
So the server keeps nothing for each browser, and a slow one delays no other.

- `commands.py` reads the flags, `settings.py` checks them, and `server.py` runs the feed and the
  HTTP server.
- `access.py` decides who gets an answer, and `listener.py` limits the connections of all others.
  `app.py` has the routes.
- `live.py` holds what all requests share. It uses `history.py` for whatever must be read from
  the log, such as an incident or a report.
- `pages.py` gathers each page's data, with the fleet's map from `racks.py`. `rendering.py` turns
  that into HTML with `templates/`. In the browser, `static/app.js` keeps the page up to date.
- `api.py` is the JSON API, and `stream.py` its server-sent events. `queries.py` reads the
  parameters of both pages and API.
- `alerts.py` decides what an Alertmanager webhook means, and `webhook.py` publishes that. Nothing
  else here writes to the bus.
"""
