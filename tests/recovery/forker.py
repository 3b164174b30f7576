"""Imports PyTorch once, and then forks a program for each line of JSON on its standard input."""

import importlib
import json
import os
import runpy
import signal
import sys
import traceback

for name in ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.optim"):
    importlib.import_module(name)
importlib.import_module("ftbus.workload.recovery.runner")
importlib.import_module("ftbus.workload.guarding")
importlib.import_module("gc").freeze()
signal.signal(signal.SIGCHLD, signal.SIG_IGN)

for line in sys.stdin:
    sys.argv, variables, output = json.loads(line)
    if pid := os.fork():
        print(pid, flush=True)
        continue
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.environ.update(variables)
    for stream in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(0)
