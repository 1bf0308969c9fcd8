"""Stores of items for tests, and a small embedding model."""

import sqlite3
from contextlib import closing

from forkpoint.store.postgres import PostgresStore
from forkpoint.store.sqlite import SqliteStore
from support.servers import sql

WORDS = ("cat", "dog", "tea")


def is_url(location):
    return str(location).startswith("postgresql://")


def store_at(location, **settings):
    return (PostgresStore if is_url(location) else SqliteStore).from_conn_string(
        location, **settings
    )


def run_sql(location, statement):
    if is_url(location):
        return sql(location, statement)
    with closing(sqlite3.connect(location)) as connection, connection:
        return connection.execute(statement).fetchall()


def count_words(texts):
    return [[float(text.count(word)) for word in WORDS] for text in texts]


def by_words(**more):
    """An `index` setting."""
    return {"embed": count_words, "dims": len(WORDS), "fields": ["text"], **more}


def keys(items):
    return [item.key for item in items]
