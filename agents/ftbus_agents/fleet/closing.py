"""Says how a fault of a node closes, and which command a person runs next, if any.

Pages, `status`, `node list` and `explain` all take these words from here.
"""

import shlex

from ftbus.health import Problem, Remedy

_RELEASE = "ftbus node release NODE --fault CODE"
_HOW = {
    "probe": "it closes by itself once its cause is gone",
    "quiet": "it closes by itself once it has not been seen for a while",
    "reboot": "it closes when the node has rebooted",
    "person": "it stays open until a person releases it",
}


def how_it_closes(problem: Problem) -> str:
    """Return a clause such as "it closes when the node has rebooted", or "" for a chip's code."""
    return _HOW[problem.node_fault.closes_by] if problem.node_fault else ""


def closing_command(problem: Problem) -> str | None:
    """Return the command that ends the fault once it is mended, or None if it needs none."""
    fault, node = problem.node_fault, shlex.quote(problem.event.node or "")
    if fault is None or problem.in_outage:
        return None
    if fault.closes_by == "reboot" or problem.remedy is Remedy.REBOOT:
        return f"ftbus node reboot {node}"
    if fault.closes_by == "probe":
        return None
    return _release_command(problem)


def _release_command(problem: Problem) -> str:
    node, code = shlex.quote(problem.event.node or ""), shlex.quote(problem.code)
    return f"ftbus node release {node} --fault {code}"


def advice_for(problem: Problem) -> str:
    """Return the rule's advice, with the node and the code filled into a release that it names."""
    return problem.advice.replace(_RELEASE, _release_command(problem))


def next_steps(problem: Problem) -> str:
    """Return the rule's advice, how the fault closes, and last any command, ready to paste."""
    steps = [advice_for(problem).strip().removesuffix("."), how_it_closes(problem)]
    if problem.in_outage:
        steps.append("an outage explains it")
    elif command := closing_command(problem):
        when = "" if command.startswith("ftbus node reboot") else "once it is mended, "
        steps.append(f"{when}run: {command}")
    return "; ".join(filter(None, steps))
