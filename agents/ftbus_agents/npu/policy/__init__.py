"""This package holds the fault policy: each code's level, and the rules that raise it.

The files' formats and the built-in levels are MindCluster's. See docs/reference/policy.md.

    rules.py          is a policy as a value, and grades a code. The health package uses it.
    load.py           builds a policy, by laying a site's files over the built-in one:
    builtin.py          reads builtin.toml,
    tables.py           reads faultCode.json and SwitchFaultCode.json,
    customization.py    reads faultCustomization.json, and
    overlay.py          reads overlay.toml, which changes single codes.
    document.py       helps the last three to read their files, and records what is odd in one.
    compare.py        says how two policies differ, and hashes one.
    export.py         writes one out as Huawei's files.
    explain.py        says what a policy makes of a code, for `ftbus policy explain`.
"""

from ftbus_agents.npu.policy.load import check_policy, load_policy
from ftbus_agents.npu.policy.rules import Policy

__all__ = ["Policy", "check_policy", "load_policy"]
