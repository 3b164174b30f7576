"""Drives a NodeHealth as a daemon would, on a virtual clock, and keeps a subscriber's view."""

import json
from dataclasses import replace

from ftbus.events.catalog.npu import Chip, Fault
from ftbus_agents.npu.health import NodeHealth
from ftbus_agents.npu.observations import Assertion, ChipAlarm, ChipsFound, Reading
from ftbus_agents.npu.policy import load_policy

START = 1_800_000_000.0
PARITY = 0x80E18005  # RestartNPU; 3 in 24 h isolate
ROWS_SPENT = 0x80E18402  # SeparateNPU
HARMLESS = 0x80E18401
UNLISTED = 0x8FFF0001


def chip(device, die=None):
    return Chip(
        device=device,
        logic_id=device,
        card=device,
        family="910B",
        die_id=die or f"die-{device}",
        reset_group=(device,),
    )


def policy_with(**parts):
    return replace(load_policy(None), **parts)


class Rig:
    def __init__(self, policy=None, chips=2):
        self.now = START
        self.health = NodeHealth(policy or load_policy(None))
        self.log = []
        self.view = {}
        self.find(*map(chip, range(chips)))
        for device in range(chips):
            self.poll(device=device)

    def call(self, method, *arguments):
        changes = getattr(self.health, method)(*arguments, self.now)
        for change in changes.faults:
            if isinstance(change, Fault):
                self.view[change.device, change.code] = change
            else:
                del self.view[change.device, change.code]
        self.log += changes.faults
        assert self.view == self.health.faults
        return changes

    def see(self, observation):
        return self.call("observe", observation)

    def find(self, *chips):
        return self.see(ChipsFound(chips))

    def poll(self, *codes, device=0, health=None):
        health = (2 if codes else 0) if health is None else health
        return self.see(Reading(device, health, dict.fromkeys(codes, "polled")))

    def alarm(self, code, assertion=Assertion.OCCUR, *, device=0, severity=2, count=1, ago=0):
        return self.see(
            ChipAlarm(device, code, assertion, severity, "alarm", self.now - ago, count)
        )

    def recover(self, code, **more):
        return self.alarm(code, Assertion.RECOVER, **more)

    def episode(self, code, lasting=1, then=10):
        """Raise and clear a code. Returns the fault as it was just before it cleared."""
        self.alarm(code)
        self.wait(lasting)
        fault = self.fault(code)
        self.recover(code)
        self.wait(then)
        return fault

    def wait(self, seconds):
        """Tick only when the core asks, so a deadline that it fails to name is noticed."""
        end = self.now + seconds
        while (due := self.health.next_tick) is not None and due <= end:
            self.now = max(self.now, due)
            self.call("tick")
            assert self.health.next_tick is None or self.health.next_tick > self.now
        self.now = end

    def restart(self, policy=None, down_s=0):
        saved = json.loads(json.dumps(self.health.save()))
        self.now += down_s
        self.health = NodeHealth(policy or self.health.policy, saved)
        assert self.health.faults.keys() == self.view.keys()
        self.view = dict(self.health.faults)

    def fault(self, code, device=0):
        return self.view.get((device, code if isinstance(code, str) else f"{code:08X}"))

    def level(self, code, device=0):
        fault = self.fault(code, device)
        return fault and fault.level

    @property
    def reasons(self):
        return [change.reason for change in self.log if not isinstance(change, Fault)]
