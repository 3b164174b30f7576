"""What the bus says about a node that keeps failing.

The repair controller keeps each node's recent incidents in one record (repair/repeats.py), with
what it has made of them. The scheduler and the console read that record here.
"""

import shlex

from ftbus import Draft, catalog
from ftbus.cli.text import span
from ftbus_agents.fleet.names import INCIDENT_RECORD
from ftbus_agents.fleet.state import NodeState, OpenCondition

resets = catalog.resets

OpenRecord = OpenCondition[resets.ResetHistory]


def record_of(node: NodeState) -> OpenRecord | None:
    return node.get(resets.RESET_RECORDED, node.name, INCIDENT_RECORD)


def flag_of(node: NodeState) -> resets.IncidentRecord | None:
    """Return the node's record if the node is flagged, avoided or held for it."""
    record = record_of(node)
    found = record.payload.node if record else None
    return found if found and found.status else None


def drafting(node: str, record: resets.IncidentRecord, cause: str | None) -> Draft:
    history = resets.ResetHistory(devices=(), node=record)
    return resets.RESET_RECORDED.draft(history, node=node, condition=INCIDENT_RECORD, cause=cause)


def tally(record: resets.IncidentRecord) -> str:
    """Word the count, as in "3 incidents in 28 days"."""
    count = len(record.incidents)
    return f"{count} incident{'s' * (count != 1)} in {span(record.window_s)}"


def describe_flag(record: resets.IncidentRecord) -> str:
    """Word the record, as in "flagged for 3 incidents in 28 days (80E18005, disk/io-error)"."""
    codes = dict.fromkeys(each.faults[0].code for each in record.incidents)
    told = f"{record.status} for {tally(record)} ({', '.join(codes)})"
    return told + f"; it would be {record.planned}, but {record.obstacle}" * bool(record.planned)


def release_command(node: str) -> str:
    return f"ftbus node release {shlex.quote(node)} --repeats"
