"""Everything between libdcmi and the node daemon. Start at `monitor.ChipMonitor`.

in the daemon     monitor, reset ── session ── roster, crosscheck (pure)
                                       │
                                    workers
                                       │ socket pair
in the worker                        worker ── outbox
                                       │ interface.Driver
                           dcmi ── abi, simulator ── silicon

The worker imports this package, and must stay small: so nothing is imported here.
"""
