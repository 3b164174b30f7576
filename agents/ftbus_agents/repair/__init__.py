"""The reset controller. docs/resets.md has its rules, and planner.py is the way in.

Only controller.py and commands.py do I/O.
"""
