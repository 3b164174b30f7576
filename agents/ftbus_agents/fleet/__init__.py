"""The read model: what the open conditions say about nodes and jobs."""
