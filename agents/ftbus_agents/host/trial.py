"""Runs each source of a health file once, with no agent, for `ftbus health check`."""

import asyncio
import contextlib
import queue
import time
from collections.abc import AsyncIterator

from ftbus.errors import InvalidInput
from ftbus_agents.host.engine import RuleEngine
from ftbus_agents.host.file import HealthFile
from ftbus_agents.host.links.source import LinkSource
from ftbus_agents.host.local import LocalHost
from ftbus_agents.host.patterns import PatternMatcher
from ftbus_agents.host.thread import SourceOutcome, SourceThread
from ftbus_agents.npu.driver.config import DriverConfig
from ftbus_agents.npu.driver.hccn import find_tool
from ftbus_agents.npu.driver.monitor import ChipMonitor
from ftbus_agents.npu.observations import ChipsFound, Observation

_FIRST_POLL_S = 30.0


async def read_sources_once(
    file: HealthFile, engine: RuleEngine, chips: DriverConfig
) -> dict[str, SourceOutcome]:
    """Run the sources. The driver is loaded only for `links`, and its failure affects no other."""
    host, refusal = LocalHost(PatternMatcher(file.rules), file.root), {}
    async with contextlib.AsyncExitStack() as stack:
        if any(plan.kind is LinkSource for plan in file.plans) and find_tool():
            try:
                await stack.enter_async_context(_driver_for(host, chips))
            except InvalidInput as error:
                refusal[LinkSource.name] = SourceOutcome(failure=str(error))
        return await _read_once(file, engine, host) | refusal


@contextlib.asynccontextmanager
async def _driver_for(host: LocalHost, chips: DriverConfig) -> AsyncIterator[None]:
    """Give the host a driver, once that has read each chip or has had the time to."""
    observations: list[Observation] = []
    monitor = ChipMonitor(chips, observations.append)
    await monitor.open()
    polling = asyncio.create_task(monitor.run())
    try:
        found = (each for each in observations if isinstance(each, ChipsFound))
        host.known_chips = [chip for each in found for chip in each.chips]
        host.driver = monitor, asyncio.get_running_loop()
        deadline = time.monotonic() + _FIRST_POLL_S
        while len(await monitor.active_codes()) < len(host.known_chips):
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(0.05)
        yield
    finally:
        polling.cancel()
        await asyncio.wait([polling])
        await monitor.close()


async def _read_once(
    file: HealthFile, engine: RuleEngine, host: LocalHost
) -> dict[str, SourceOutcome]:
    """Run all sources side by side, each to the end of its backlog, and feed the engine."""
    arrivals: queue.Queue[tuple[str, SourceOutcome]] = queue.Queue()

    def deliver(thread: SourceThread, outcome: SourceOutcome) -> None:
        if not (outcome.report and outcome.report.more):
            thread.stop()
        arrivals.put((thread.plan.name, outcome))

    threads = {plan.name: SourceThread(plan, host, None, False, deliver) for plan in file.plans}
    outcomes: dict[str, SourceOutcome] = {}
    try:
        for thread in threads.values():
            thread.start()
        while waiting := threads.keys() - outcomes.keys():
            try:
                name, outcome = await asyncio.to_thread(arrivals.get, timeout=0.2)
            except queue.Empty:
                hung = {name: threads[name].why_hung() for name in waiting}
                outcomes |= {name: SourceOutcome(failure=why) for name, why in hung.items() if why}
                continue
            if outcome.report:
                engine.observe(name, outcome.report, time.time())
            if not (outcome.report and outcome.report.more):
                outcomes[name] = outcome
    finally:
        for thread in threads.values():
            thread.stop()
        for thread in threads.values():
            thread.join(0.5)
        host.matcher.close()
    return outcomes
