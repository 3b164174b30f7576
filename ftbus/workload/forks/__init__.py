"""The fork servers, from which `ftbus run --recover` starts its command anew.

- `servers.py` starts them, and tells a Python command from any other.
- `forkserver.py` is a server, and makes each fork run the program as its interpreter would.
- `preload.py` chooses the modules that the server imports ahead of time, and checks each.
- `warm_guard.py` is one of those modules, for a program that uses ftbus.
"""
