"""Reads the kernel's log, as it is written or from a saved file.

    /dev/kmsg ── kmsg.py ───┐
                            ├─► KernelRecord ── messages.py ─► symptoms
    a file ───── saved.py ──┘

`rules.toml` has the wordings of the messages, and grades them. `messages.py` adds what one pattern
cannot say, such as which lines belong together. `source.py` is the source, and keeps the cursor.
"""
