"""Internal: checkpoint records, task logs, leases and the backends that store them."""
