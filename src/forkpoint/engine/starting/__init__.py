"""Putting a run or an update at a checkpoint: the lease, loading, answers and forks."""
