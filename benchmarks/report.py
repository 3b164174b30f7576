"""Prints figures beside their targets."""

import math


def percentile(samples, share):
    """By nearest rank, so it is always a value that was measured."""
    return sorted(samples)[max(0, math.ceil(share * len(samples)) - 1)]


def heading(title):
    print(f"\n{title}\n{'-' * len(title)}", flush=True)


def figure(name, value, *, target=None, met=None):
    verdict = "" if target is None else f"  [target: {target}: {'met' if met else 'MISSED'}]"
    print(f"{name:<58} {value}{verdict}", flush=True)


def milliseconds(samples_s):
    median, p99 = (1000 * percentile(samples_s, share) for share in (0.5, 0.99))
    return f"median {median:.2f} ms, p99 {p99:.2f} ms, n={len(samples_s)}"
