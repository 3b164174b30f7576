"""The wrapper's side of `ftbus run --recover`. ../recovery/ is the program's side.

- `channel.py` has the messages between the two sides.
"""
