"""Drills: the demo, its job, and the backtest."""
