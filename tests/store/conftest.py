import pytest

from forkpoint.store.memory import InMemoryStore
from support.items import store_at


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def open_store(request, tmp_path):
    """Opens one more store, with these settings, on this test's database."""
    opened = []

    def open_one(**settings):
        if request.param == "memory":
            store = InMemoryStore(**settings)
        elif request.param == "sqlite":
            store = store_at(str(tmp_path / "items.db"), **settings)
        else:
            url = request.getfixturevalue("pgvector_url" if "index" in settings else "postgres_url")
            store = store_at(url, **settings)
        opened.append(store)
        return store

    yield open_one
    for store in opened:
        store.close()


@pytest.fixture
def store(open_store):
    """Each kind of store in turn."""
    return open_store()
