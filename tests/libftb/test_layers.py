"""import-linter cannot see C, so the layers of libftb's source are held here."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

import ftbus.libftb


def test_no_c_module_includes_one_that_depends_on_it():
    includes = {}
    for path in (Path(ftbus.libftb.__file__).parent / "src").glob("*.[ch]"):
        headers = set(re.findall(r'#include "(\w+)\.h"', path.read_text()))
        includes.setdefault(path.stem, set()).update(headers - {path.stem})
    order = list(TopologicalSorter(includes).static_order())  # it raises for a circle
    assert order.index("client") < order.index("stream") < order.index("api")
