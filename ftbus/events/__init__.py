"""This package defines what an event is, and how events are selected. Nothing here does I/O.

event.py    `Event`, which subscribers receive, and `Draft`, which publishers send
raw.py      `RawEvent`, a cheaper form of the same fields, for the broker and the wire
deferred.py makes an `Event` from a raw one at its first use, since most callers never read theirs
models.py   the base of events and payloads: pydantic, or in `ftbus run` its stand-in, light.py
filters.py  the language in which a subscription or a watch says which events it wants
schema.py   the events that a program declares in advance, as in FTB
kinds.py    finds an event's entry in the catalog
catalog/    the built-in events: their names, their payloads, and who may publish each

FTB is the Fault Tolerance Backplane, whose spaces, severities and filters ftbus keeps. `ftbus.wire`
encodes events, and checks those that come from outside.
"""

uses_pydantic = True  # `ftbus run` clears this before it imports any module here
