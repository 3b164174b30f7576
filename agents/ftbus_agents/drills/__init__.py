"""Two ways to try ftbus without hardware: `ftbus demo`, and `ftbus backtest` in `backtest/`.

The demo runs real processes on simulated chips:

- `commands.py` is the command, and ties the following files together.
- `cluster.py` starts a broker, the agents and the controllers in a temporary folder.
- `demo.py` submits jobs, injects faults, and checks the jobs' results.
- `web_demo.py` is the endless demo behind `--web`, and `past.py` makes up a past for its report.
- `allreduce.py` is the training program that those jobs run.
- `recovery_demo.py` is the demo behind `--recover`, and `training.py` is its PyTorch program.
- `narrator.py` follows the bus, and prints what happens.

`trace.py` reads a public trace of production faults, which the demo and the backtest can both play.
"""
