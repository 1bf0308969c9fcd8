import pytest

from support.engines import OURS
from support.workers import Site


@pytest.fixture
def site(request, postgres_url, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKER_FOLDER", str(tmp_path))
    engine = request.getfixturevalue("engine") if "engine" in request.fixturenames else OURS
    with Site(postgres_url, tmp_path, engine) as made:
        yield made
