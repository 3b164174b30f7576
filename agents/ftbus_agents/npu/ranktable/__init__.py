"""This package reads HCCL rank tables, which say which rank of a job runs on which chip.

read.py parses each of the file's forms into the values of table.py. locate.py then finds the
entries that belong to this node. docs/rank-tables.md describes the matching, and
docs/reference/binding.md the forms.
"""

from ftbus_agents.npu.ranktable.locate import own_entries
from ftbus_agents.npu.ranktable.read import read_rank_table
from ftbus_agents.npu.ranktable.table import RankEntry, RankTable

__all__ = ["RankEntry", "RankTable", "own_entries", "read_rank_table"]
