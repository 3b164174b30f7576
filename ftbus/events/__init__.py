"""Events, filters and the catalog of built-in events. Nothing here does I/O."""
