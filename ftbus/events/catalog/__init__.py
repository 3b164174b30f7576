"""The built-in events and their payloads."""
