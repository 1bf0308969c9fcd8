"""The SQLite dialect of the SQL store."""
