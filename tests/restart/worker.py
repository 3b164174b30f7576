"""A rank that knows nothing of recovery, and needs no ftbus. It writes down how it was started.

It works until the file `finish` appears in its folder, and exits with the status in `fail-RANK`.
"""

import json
import os
import sys
import time
from pathlib import Path

folder, rank = Path(sys.argv[1]), os.environ.get("FTBUS_RANK") or os.environ["PMI_RANK"]
generation = os.environ.get("FTBUS_GENERATION", "0")
told = {
    k: v for k, v in os.environ.items() if k.startswith(("FTBUS", "MASTER", "TORCH", "PMI", "MPI"))
}
facts = {"pid": os.getpid(), "variables": told}
(folder / f"{os.getpid()}.new").write_text(json.dumps(facts))
(folder / f"{os.getpid()}.new").rename(folder / f"started-{generation}-{rank}")
step = int(os.environ.get("FIRST_STEP", 0)) * int(generation)
while not (folder / "finish").exists() and not (folder / f"finish-{rank}").exists():
    if "STEPS" in os.environ and not (folder / f"stall-{generation}").exists():
        step += 1
        Path(os.environ["FTBUS_PROGRESS_FILE"]).write_text(str(min(step, int(os.environ["STEPS"]))))
    if (failure := folder / f"fail-{rank}").exists():
        sys.exit(int(failure.read_text() or 1))
    time.sleep(0.02)
