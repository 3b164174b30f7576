"""Looks at a daemon as a probe, a scraper or a container runtime would."""

from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families

from ftbus.cli.app import load
from ftbus.cli.commands import all_commands
from tests.support.waiting import PATIENCE_S

METRICS = ("--metrics", "127.0.0.1:0")


def port_of(process):
    return int(process.wait_for(r"metrics at http://127.0.0.1:(\d+)/")[1])


def get(process, path, method="GET"):
    connection = HTTPConnection("127.0.0.1", port_of(process), timeout=PATIENCE_S)
    try:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def samples(text):
    """Parse metrics into a dict, keyed by name or by name and label values."""
    return {
        (each.name, *each.labels.values()) if each.labels else each.name: each.value
        for family in text_string_to_metric_families(text)
        for each in family.samples
    }


def scrape(process):
    return samples(get(process, "/metrics")[1])


def parsed(arguments):
    """Return the values that the real command line makes of `ftbus ARGUMENTS`."""
    name, *flags = arguments
    return load(name, all_commands()[name]).make_context(name, flags).params
