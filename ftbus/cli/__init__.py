"""The `ftbus` command, and its terminal views."""
