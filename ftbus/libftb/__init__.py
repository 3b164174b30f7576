"""The drop-in libftb: its C source, and what builds it."""
