"""Internal: records, values, leases and the stores that hold them."""
