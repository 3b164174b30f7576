"""The node daemon: watches the chips, serves the node socket, and carries out orders."""
