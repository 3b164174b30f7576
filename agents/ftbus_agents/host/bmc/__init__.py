"""Talks to a server's baseboard management controller (BMC), over Redfish or IPMI.

`source.py` is the source of health, and `power.py` power-cycles a server. Start at either.

- `settings.py` says where a BMC is. `ipmi.py` and `redfish.py` carry requests to it, and
  `connect.py` loads the latter. `resources.py` reads the fields of a Redfish reply.
- The source has three readers. `walk.py` fetches Redfish's parts, which `parts.py` judges.
  `eventlog.py` follows the IPMI event log, whose entries `sel.py` pairs. `alarms.py` asks for
  Huawei's current alarms.
- `symptoms.py` merges what the three see, and `rules.toml` grades it.
- `saved.py` reads files in place of a BMC.
"""
