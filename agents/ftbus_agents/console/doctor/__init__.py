"""`ftbus doctor`: checks a host and its way to the bus. It changes nothing."""
