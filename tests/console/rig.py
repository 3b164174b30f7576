"""Drafts for a fleet, and a broker's status, for tests and for the picture of `top`."""

import asyncio
from dataclasses import replace

import msgspec

from ftbus import catalog
from ftbus_agents.console.broker import CONTROLLERS, BrokerStatus

npu, scheduling = catalog.npu, catalog.scheduling


def inventory(node, chips=8):
    group = tuple(range(chips))
    listed = tuple(
        npu.Chip(device=at, logic_id=at, card=at, family="910B", model="910B3", reset_group=group)
        for at in group
    )
    return npu.NPU_INVENTORY.draft(npu.Inventory(chips=listed), node=node, condition="inventory")


def fault(node, device=0, level="RestartNPU", code="80E18005", description="", **about):
    payload = npu.Fault(device=device, code=code, level=level, description=description)
    condition = f"fault/{device}/{code}"
    severity = payload.level.severity
    return npu.NPU_FAULT.draft(payload, severity=severity, node=node, condition=condition, **about)


def fault_of_no_chip(node, **about):
    """An NPU_FAULT that lacks its device, as one typed by hand may."""
    return replace(fault(node, **about), payload={"code": "80E18005", "level": "RestartNPU"})


def node_fault(node, impact="drain", job=None, attempt=None, **fields):
    fields = {"source": "kernel", "component": "disk/nvme0", "code": "io-error", **fields}
    payload = catalog.node.NodeFault(impact=impact, **fields)
    return catalog.node.NODE_FAULT.draft(
        payload, severity=payload.impact.severity, node=node, job=job, attempt=attempt,
        condition=f"test/{payload.component}/{payload.code}/{job}",
    )  # fmt: skip


def node_recovery(opened):
    recovery = catalog.node.NodeRecovery.model_validate(opened.payload)
    return catalog.node.NODE_RECOVERED.closing(opened, recovery)


def allocation(node, job, devices, attempt="1", first_rank=0, **about):
    seats = tuple(scheduling.Seat(device=at, rank=first_rank + at) for at in devices)
    return scheduling.CHIPS_ALLOCATED.draft(
        scheduling.Allocation(seats=seats),
        node=node, job=job, attempt=attempt, condition=f"chips/{job}/{attempt}", **about,
    )  # fmt: skip


async def send(bus, *drafts):
    return await asyncio.gather(*map(bus.send, drafts))


def broker(**changes):
    leases = [{"name": name, "scope": "controller", "holder": "head"} for name in CONTROLLERS]
    usual = {
        "url": "ipc://bus", "user": "root", "role": "operator", "first": 1, "head": 0,
        "store_bytes": 0, "disk_full": False, "clients": 1, "subscribers": [], "leases": leases,
    }  # fmt: skip
    return msgspec.convert(usual | changes, BrokerStatus)


def screen_text(app):
    """What a terminal would show, without its colours."""
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())
