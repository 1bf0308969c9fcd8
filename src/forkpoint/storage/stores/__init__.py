"""Internal: the built-in implementations of the storage contract."""
