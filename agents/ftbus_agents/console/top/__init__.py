"""`ftbus top`: the live view."""
