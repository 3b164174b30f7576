"""The client and the controllers' events are public, so `public_api.txt` may only gain lines."""

import dataclasses
import inspect
import re
from pathlib import Path

import ftbus_agents.scheduler
from ftbus import catalog
from ftbus_agents.scheduler import Client, Container, Job
from ftbus_agents.scheduler.builtin.reports import JobReport, NodeReport, QueueReport


def members(cls):
    for name, member in vars(cls).items():
        if not name.startswith("_"):
            called = f"({', '.join(parameters(member))})" if callable(member) else ""
            yield f"{cls.__name__}.{name}{called}"
    for name in re.findall(r"self\.([a-z]\w*) =", inspect.getsource(cls)):
        yield f"{cls.__name__}.{name}"


def parameters(method):
    for each in list(inspect.signature(method).parameters.values())[1:]:
        yield each.name + "=" * (each.kind is each.KEYWORD_ONLY)


def client():
    yield from ftbus_agents.scheduler.__all__
    yield from (*members(Client), *members(Job))
    for cls in (Container, JobReport, NodeReport, QueueReport):  # what the calls return
        yield f"{cls.__name__}({', '.join(each.name for each in dataclasses.fields(cls))})"


def defined_in(module):
    prefix = module.__name__.rpartition(".")[2]
    for name in re.findall(r"^(?:class )?([A-Za-z]\w*)(?: =|\()", inspect.getsource(module), re.M):
        value = getattr(module, name)
        if isinstance(value, catalog.Kind):
            yield f"{prefix}.{name}: {value.payload.__name__}"
        elif isinstance(value, type):
            yield f"{prefix}.{name}({', '.join(value.model_fields)})"
        else:
            yield f"{prefix}.{name}"


def surface():
    modules = (catalog.bus, catalog.resets, catalog.scheduling)
    return sorted([*client(), *(line for each in modules for line in defined_in(each))])


def test_the_public_surface_is_the_one_on_record():
    assert surface() == Path(__file__).with_name("public_api.txt").read_text().splitlines()
