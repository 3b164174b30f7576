"""Runs Slurm's client programs, with arguments and no shell."""

import asyncio
import contextlib
import os

from ftbus_agents.scheduler.backend import BackendError

# Someone's defaults for these programs would hide jobs from us, or aim at another cluster.
_USER_DEFAULTS = ("SINFO_", "SQUEUE_", "SCONTROL_", "SCANCEL_", "SLURM_CLUSTERS")


async def run(program: str, *arguments: str) -> str:
    """Run the program and return its standard output, or raise BackendError.

    Cancelling kills the program, but its request may still take effect.
    """
    try:
        process = await asyncio.create_subprocess_exec(
            program,
            *arguments,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env={
                key: value
                for key, value in os.environ.items()
                if not key.startswith(_USER_DEFAULTS)
            },
        )
    except OSError as error:
        raise BackendError(f"cannot run Slurm's {program}: {error.strerror}") from None
    try:
        output, complaint = await process.communicate()
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
    if process.returncode:
        said = " ".join((complaint or output).decode(errors="replace").split())[-500:]
        raise BackendError(f"{program} failed: {said or f'exit status {process.returncode}'}")
    return output.decode(errors="replace")
