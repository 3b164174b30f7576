import contextlib
import tempfile
from pathlib import Path

import pytest

from tests.recovery.jobs import Forker
from tests.support.leftovers import MARK
from tests.workload.rig import environment


@pytest.fixture(scope="session")
def forker():
    with (
        tempfile.TemporaryDirectory(prefix=f"{MARK}-") as folder,
        contextlib.closing(Forker(environment("torch") / "python", Path(folder))) as made,
    ):
        yield made
