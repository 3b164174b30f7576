"""What every back end shares: which chips to hold, which attempts to move, what is drained.

No I/O and no clock. `Planner.decide` compares the bus with a cluster manager's view, and returns
events to publish and actions to take. An action is returned only once its intent is on the bus.
"""
