"""A source that reports what a test tells it to, with a few rules of its own."""

import queue
import threading
from pathlib import Path

from ftbus_agents.host.source import HostReport, HostSource, Symptom, SymptomKind
from ftbus_agents.host.values import Duration, SettingsTable

HOLDS, OCCURRED, ENDED = SymptomKind.HOLDS, SymptomKind.OCCURRED, SymptomKind.ENDED


class ToySettings(SettingsTable):
    every: Duration = 0.02


def toy_source(source_name="toy"):
    """Return a new class, whose attributes steer all of its instances."""

    class Toy(HostSource):
        name, settings_type = source_name, ToySettings
        rules_file = Path(__file__).with_name("toy.toml")
        holding, news = [], queue.SimpleQueue()  # news: symptoms, or an exception to raise
        failure, absent, unblocked = None, None, threading.Event()
        built, pardoned, reads = [], [], 0

        def __init__(self, host, settings, note=None, rebooted=False):
            super().__init__(host, settings)
            self.every_s, self.cursor = settings.every, note or 0
            self.built.append((note, rebooted))

        def why_absent(self):
            return Toy.absent

        def read(self):
            Toy.unblocked.wait()
            Toy.reads += 1
            if Toy.failure:
                raise Toy.failure
            symptoms = list(Toy.holding)
            if not Toy.news.empty():
                symptoms += Toy.news.get()
                self.cursor += 1
            return HostReport(symptoms, note=self.cursor, more=not Toy.news.empty())

        def pardon(self, faults):
            Toy.pardoned += faults

    Toy.unblocked.set()
    return Toy


def symptom(code, kind=HOLDS, component="part/0", **more):
    return Symptom(f"toy/{code}", component, kind, **more)
