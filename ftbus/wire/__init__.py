"""What goes over a socket, and the sockets. docs/protocol.md is the specification."""
