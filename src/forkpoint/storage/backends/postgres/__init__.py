"""The PostgreSQL dialect of the SQL store. Only this package imports psycopg."""

from forkpoint.errors import MissingExtraError

try:
    import psycopg  # noqa: F401
except ImportError as error:
    raise MissingExtraError.of("PostgreSQL", "postgres") from error
