"""Memory across threads: items under namespaces, in memory, in SQLite or in PostgreSQL."""

__all__: list[str] = []
