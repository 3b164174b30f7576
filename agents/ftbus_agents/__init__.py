"""All that runs on the bus: the node agent, the controllers and the drills."""
