"""Starts a peer's processes as forks of one, so that the benchmark pays for one import."""

import gc
import multiprocessing

import torch._dynamo  # noqa: F401 - or the first optimizer of each process would import it

from ftbus.linux import adopt_orphans


def start(function, *arguments):
    adopt_orphans()  # NVRx's monitors are daemons, which the benchmark must find to end them
    gc.freeze()  # as ftbus's fork server does: a full collection would walk all of PyTorch
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process
