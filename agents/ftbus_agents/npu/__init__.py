"""This package holds all that ftbus knows about Ascend chips. It never talks to the bus.

A fault passes through it in this order, and the node agent (`ftbus_agents.node`) joins the steps:

    driver/          watches and resets the chips through libdcmi, or through a simulator
    observations.py  is what the driver says: alarms, readings, drops and failed calls
    health/          turns observations into open faults, each with a level
    policy/          gives health/ the level of each code, and the rules that raise it

Apart from that path, `ranktable/` says which rank of a job runs on which chip. `commands.py` has
`ftbus policy` and `ftbus rank-table`, and `jsonvalues.py` helps both to read Huawei's JSON files.
"""
