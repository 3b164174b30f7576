"""This package watches and resets a node's chips. Start reading at `monitor.ChipMonitor`.

A call into libdcmi can hang or crash, so every call is made in a worker process that the agent can
replace.

In the agent's process:

    monitor.py     is the entry point: it runs the poll loop, and starts resets
    reset.py       is the reset procedure, and its outcomes
    session.py     makes calls for both, and recovers when a worker or the callbacks fail
    supervisor.py  starts, calls and kills worker processes
    reporter.py    decides which callbacks and poll results become observations
    hccs.py        reads the HCCS ports, in a second worker
    inventory.py   keeps what is known of each chip

In the worker's process:

    worker.py      answers calls, and forwards fault callbacks with floods merged
    dcmi.py        is the real driver, loaded by library.py with the C types of abi.py
    hccn.py        counts an Ascend 950's dead network ports, with the driver's own tool
    simulator.py   is the simulated driver, and the simulated chips behind it
    openfiles.py   finds the processes that hold simulated chips

In both: config.py chooses between the two drivers, interface.py is what both offer, messages.py is
what crosses the socket between the processes, families.py knows the kinds of chip, and
environment.py knows what the driver allows a process in a sandbox, container or virtual machine.

The worker imports this package and must stay small, so this file imports nothing.
"""
