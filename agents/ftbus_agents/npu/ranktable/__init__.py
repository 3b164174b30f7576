"""HCCL rank tables: which rank of a job runs on which chip."""

from ftbus_agents.npu.ranktable.locate import own_entries
from ftbus_agents.npu.ranktable.read import read_rank_table
from ftbus_agents.npu.ranktable.table import Entry, RankTable

__all__ = ["Entry", "RankTable", "own_entries", "read_rank_table"]
