"""`ftbus explain`: one incident, from the log."""
