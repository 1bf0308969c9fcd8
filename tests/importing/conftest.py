from contextlib import ExitStack

import pytest

from forkpoint.checkpoint.base import BaseCheckpointSaver
from forkpoint.storage.backends.open_store import open_store
from support.importing import Move


@pytest.fixture(params=["sqlite", "postgres"])
def move(request, tmp_path):
    with ExitStack() as opened:
        if request.param == "sqlite":
            from langgraph.checkpoint.sqlite import SqliteSaver as Saver

            location = str(tmp_path / "app.db")
        else:
            from langgraph.checkpoint.postgres import PostgresSaver as Saver

            location = request.getfixturevalue("postgres_url")
        theirs = opened.enter_context(Saver.from_conn_string(location))
        theirs.setup()
        ours = opened.enter_context(BaseCheckpointSaver(open_store(location)))
        yield Move(location, theirs, ours)
