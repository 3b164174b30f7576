"""What runs beside a rank: `ftbus.guard()` and `ftbus run`."""
