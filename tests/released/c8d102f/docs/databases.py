from forkpoint.checkpoint.sqlite import SqliteSaver

with SqliteSaver.from_conn_string("threads.db") as saver:
    assert list(saver.list_threads()) == []


from forkpoint.checkpoint.base import BaseCheckpointSaver
from forkpoint.checkpoint.sqlite import SqliteStore

with BaseCheckpointSaver(SqliteStore("threads.db", read_only=True)) as viewer:
    assert list(viewer.list_threads()) == []


import os

from forkpoint.checkpoint.postgres import PostgresSaver

with PostgresSaver.from_conn_string(os.environ["PG_URL"], schema="agents") as saver:
    saver.setup()
