"""The MQTT bridge, which sends events and open conditions out, and takes alarms in.

`commands.py` turns flags into the `settings.py` of a bridge, and runs `bridge.py`. That keeps one
`connection.py` open for each direction, and runs three workers on them:

    forwarder.py  out: every event, in order and at least once
    mirror.py     out: a retained message for each open condition
    intake.py     in: alarms, which `alarms.py` checks and turns into events

`topics.py` and `messages.py` define what appears on the server. The workers count what they do in
`state.py`, which `metrics.py` reports.
"""
