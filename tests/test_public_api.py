"""What users' programs may rely on, so `public_api.txt` may only gain lines and arguments.

After adding to the API, rewrite it with `python -m tests.test_public_api`.
"""

import dataclasses
import enum
import inspect
import re
from pathlib import Path

import pydantic

import ftbus
import ftbus.testing
import ftbus_agents.scheduler
from ftbus import catalog
from ftbus.client.blocking import BlockingSubscription, BlockingWatch
from ftbus_agents.scheduler.builtin.reports import JobReport, NodeReport, QueueReport

RECORD = Path(__file__).with_name("public_api.txt")
PACKAGES = (ftbus, ftbus.testing, ftbus_agents.scheduler, catalog)
RETURNED = (BlockingSubscription, BlockingWatch, JobReport, NodeReport, QueueReport)


def call(function):
    marks = {"KEYWORD_ONLY": "{}=", "VAR_KEYWORD": "**{}", "VAR_POSITIONAL": "*{}"}
    parameters = inspect.signature(function).parameters.values()
    named = (marks.get(each.kind.name, "{}").format(each.name) for each in parameters)
    return f"({', '.join(each for each in named if each != 'self')})"


def fields(cls):
    if issubclass(cls, enum.Enum):
        return list(cls.__members__)
    if issubclass(cls, pydantic.BaseModel):
        return list(cls.model_fields)
    if dataclasses.is_dataclass(cls):
        return [each.name for each in dataclasses.fields(cls)]
    return list(getattr(cls, "_fields", ()))


def described(name, value):
    if isinstance(value, catalog.Kind):
        yield f"{name}: {value.space}, {value.payload.__name__}"
    elif inspect.isfunction(value):
        yield name + call(value)
    elif not isinstance(value, type):
        yield name
    else:
        yield f"{name}({', '.join(fields(value))})" if fields(value) else name
        for cls in (each for each in value.__mro__ if each.__module__.startswith("ftbus")):
            attributes = dict.fromkeys(
                re.findall(r"self\.([a-z]\w*)\b[^=(\n.]* = ", inspect.getsource(cls))
            )
            for member, each in (attributes | dict(vars(cls))).items():
                if not member.startswith(("_", "model_")) and member not in fields(value):
                    yield f"{name}.{member}{call(each) if inspect.isfunction(each) else ''}"


def public_names():
    for package in PACKAGES:
        for name in package.__all__:
            yield f"{package.__name__.replace('.events', '')}.{name}", getattr(package, name)
    for cls in RETURNED:
        yield cls.__name__, cls
    for name, module in inspect.getmembers(catalog, inspect.ismodule):
        if name in catalog.__all__:
            defined = r"^(?:class |def )?([A-Za-z]\w*)(?: =|\()"
            for each in re.findall(defined, inspect.getsource(module), re.MULTILINE):
                yield f"ftbus.catalog.{name}.{each}", getattr(module, each)


def surface():
    return sorted({line for name, value in public_names() for line in described(name, value)})


def test_the_public_surface_is_the_one_on_record():
    assert surface() == RECORD.read_text().splitlines()


if __name__ == "__main__":
    RECORD.write_text("\n".join(surface()) + "\n")
