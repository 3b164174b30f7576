"""What controllers and consoles share: the fleet as its conditions show it, and the loop."""
