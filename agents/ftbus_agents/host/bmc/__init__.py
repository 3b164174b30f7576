"""Talks to a server's baseboard management controller (BMC), over Redfish or IPMI.

- `settings.py` says where a BMC is. `redfish.py` and `ipmi.py` carry requests to it.
- `power.py` asks for the power state, and power-cycles the server.
"""
