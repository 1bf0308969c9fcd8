import pytest

from support.workers import Site


@pytest.fixture
def site(postgres_url, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKER_FOLDER", str(tmp_path))
    with Site(postgres_url, tmp_path) as made:
        yield made
