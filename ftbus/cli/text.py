"""Formats text for people without Rich, since daemons and `ftbus run` must start quickly."""


def escape_controls(text: object) -> str:
    """Spell out control characters, so that text cannot steer a terminal or fake a line."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def shorten(text: str, most: int) -> str:
    """Return the text as one printable line of at most this many characters."""
    text = escape_controls(text[: most + 1])
    return text if len(text) <= most else text[: most - 1] + "…"


_UNITS = ((1, "ms", 0.001), (120, "s", 1), (7200, "min", 60), (172800, "h", 3600))


def span(seconds: float) -> str:
    """Format a length of time in the one unit that suits it, such as `250 ms` or `3.5 h`."""
    for limit, unit, size in _UNITS:
        if abs(seconds) < limit:
            amount = seconds / size
            return f"{amount:.{1 if abs(amount) < 10 else 0}f} {unit}"
    return f"{seconds / 86400:.1f} d"
