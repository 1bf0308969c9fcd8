"""Internal: plans steps, runs their tasks and records them."""
