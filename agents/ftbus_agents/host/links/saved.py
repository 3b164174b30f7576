"""Reads a transcript of hccn_tool, in which each output follows its command line.

MindCluster's fault diagnosis saves one as npu_info_before.txt. Other commands are passed over.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from ftbus.errors import InvalidInput
from ftbus.textfile import read_text
from ftbus_agents.host.links import output
from ftbus_agents.host.links.history import ChipLink, LinkHistory, optics, unreachable
from ftbus_agents.host.source import HostReport, Symptom, SymptomKind
from ftbus_agents.npu.driver.hccn import parse_ports

_OPTIONS = ("-link", "-link_stat", "-stat", "-optical", "-net_health", "-dev_info")


def scan_hccn(path: Path) -> Iterator[HostReport]:
    """Judge the last reading of each state, and the rise of each counter between two readings."""
    commands = list(_commands(read_text(path)))
    if not commands:
        example = "hccn_tool -i 0 -optical -g"
        raise InvalidInput(f"{path} has no command line such as `{example}` before its output")
    history, occurred = LinkHistory(), list[Symptom]()
    states: dict[tuple[ChipLink, str], list[Symptom]] = {}
    for link, option, text in commands:
        for (about, topic), symptoms in _judge(history, link, option, text):
            states[about, topic] = [each for each in symptoms if each.kind is SymptomKind.HOLDS]
            occurred += (each for each in symptoms if each.kind is SymptomKind.OCCURRED)
    # A port counts as cabled unless the file shows that it has never been up.
    uncabled = {link for link, topic in states if topic == "link" and not history.was_up(link)}
    held = [each for (link, _), found in states.items() if link not in uncabled for each in found]
    yield HostReport([*occurred, *held])


def _judge(
    history: LinkHistory, link: ChipLink, option: str, text: str
) -> Iterator[tuple[tuple[ChipLink, str], list[Symptom]]]:
    if option == "-link" and (is_up := output.parse_link(text)) is not None:
        yield (link, "link"), [*history.link_state(link, is_up)]
    elif option == "-dev_info":
        for port in parse_ports(text):
            about = ChipLink.of_950(link.device, port.die, port.port)
            yield (about, "link"), [*history.link_state(about, port.is_up)]
    elif option == "-link_stat" and (statistics := output.parse_link_statistics(text)):
        # This counter's total is the link's history since the chip's boot, so it is judged too.
        history.count_flaps_from_boot(link)
        if statistics.up_count:
            history.best.setdefault(link.component, 1)
        state = history.link_state(link, statistics.up_count > 0 and statistics.is_up is not False)
        yield (link, "link"), [*history.flaps(link, statistics), *state]
    elif option == "-stat":
        yield (link, option), [*history.errors(link, output.parse_counters(text))]
    elif option == "-optical":
        yield (link, option), optics(link, output.optics_trouble(text))
    elif option == "-net_health" and (status := output.parse_net_health(text)):
        yield (link, option), [] if status in ("Success", "Init") else [unreachable(link, status)]


def _commands(transcript: str) -> Iterator[tuple[ChipLink, str, str]]:
    """Yield each command's port, option and output."""
    for block in transcript.split("hccn_tool ")[1:]:
        line, _, text = block.partition("\n")
        numbers = {flag: int(n) for flag, n in re.findall(r"-([iup]) +([0-9]{1,4})\b", line)}
        option = next((word for word in line.split() if word in _OPTIONS), None)
        if option and "i" in numbers:
            link = ChipLink(numbers["i"])
            if "u" in numbers and "p" in numbers:
                link = ChipLink.of_950(numbers["i"], numbers["u"], numbers["p"])
            yield link, option, text.partition("npu-smi")[0]
