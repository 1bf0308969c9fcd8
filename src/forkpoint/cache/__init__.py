"""Caches for the results of nodes and tasks that have a `CachePolicy`."""

__all__: list[str] = []
