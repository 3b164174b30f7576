"""The `ftbus` command: how it starts, what all commands share, and the bus's own commands.

`main.py` is the entry point. `app.py` looks the command up in the table in `commands.py`, and
imports only that command's module, under `imports.py`. `settings.py` then lets its flags come from
variables and the settings file. To add a command, write a Typer function and give it a row in that
table, or in the table in `ftbus_agents/commands.py`. Only `ftbus run` differs: `flags.py` reads its
flags, so that a rank need not load Typer.

The bus's own commands are in `serve.py`, `publish.py`, `monitor.py`, `run.py`, `keys.py`,
`subscribers.py`, `backup.py` and `libftb.py`.

Commands share their common flags and value parsers through `options.py`. They print through
`output.py`, and show an event with `eventline.py`. Both use Rich, which is slow to import, so the
formatting that daemons and `ftbus run` need is apart in `text.py`.

A daemon runs under `daemon.py`, which sets up logging and signals. `serving.py` reports its health:
to systemd through `systemd.py`, and over HTTP through `endpoint.py`.
"""
