"""Gateways carry events between the bus and other systems, one subpackage for each system.

A gateway is an ordinary client: it uses only the public API of `ftbus`, and `fleet/`.
"""
