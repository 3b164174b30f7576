"""A coverage-guided run of one fuzz target, for use by hand.

    python -m tests.fuzz.guided TARGET FOLDER -max_total_time=60

A Python target needs atheris, and a C target clang. FOLDER keeps the corpus, and any input that
fails. Further flags are libFuzzer's.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path


def main(name, folder, *flags):
    instrumenting = contextlib.nullcontext()
    if not name.startswith("c-"):
        import atheris

        atheris.enabled_hooks.add("str")
        instrumenting = atheris.instrument_imports(["ftbus.wire.zmtp", "ftbus.events.filters"])
    with instrumenting:
        from tests.fuzz import targets

    target, seeds = (targets.PYTHON | targets.C)[name]
    (corpus := Path(folder, name)).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = [str(corpus), f"-artifact_prefix={corpus}-", "-timeout=10", *flags]
    if name in targets.PYTHON:
        atheris.Setup([sys.argv[0], *flags], target)
        atheris.Fuzz()
        return
    libfuzzer = ("-O1", "-fsanitize=fuzzer", "-DLIBFUZZER")
    fuzzer = targets.compile_c(Path(folder, "fuzzer"), "clang", *libfuzzer)
    subprocess.run([fuzzer, *flags], env=os.environ | {"FUZZ_TARGET": name}, check=True)
    # libFuzzer knows only the sanitizers' verdict, so what it has found is judged as well.
    inputs = [each.read_bytes() for each in corpus.iterdir()]
    accepted = targets.run_c(targets.compile_c(Path(folder, "judged"), "gcc"), name, inputs)
    print(f"Python agrees on all {len(inputs)} inputs of the corpus; {accepted} are accepted")


if __name__ == "__main__":
    main(*sys.argv[1:])
