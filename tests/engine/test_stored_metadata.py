"""Which parts of a config go into checkpoints."""

import pytest

from engine.rig import ask
from forkpoint.storage.retention import all_records

SECRET_KEYS = [
    "api_key", "apiKey", "OPENAI_API_KEY", "x-api-key", "anthropic_key", "token", "access_token",
    "refreshToken", "client_secret", "password", "db_passwd", "authorization", "credentials",
    "cookie", "private_key", "dsn", "api_tokens", "token_v2", "openaikey",
]  # fmt: skip
ORDINARY_KEYS = ["user_id", "model", "max_tokens", "token_limit", "author", "keyword", "cache_key"]


@pytest.mark.parametrize("section", ["configurable", "metadata"])
def test_keys_that_look_like_secrets_reach_nodes_but_no_checkpoint(rig, section):
    given = dict.fromkeys(SECRET_KEYS + ORDINARY_KEYS, "value") | {"url": "redis://:pw@cache/0"}

    def look(state, config):
        return {"item": given.items() <= config[section].items()}

    thread = rig.thread(rig.build("START>a", a=look))
    config = {**thread.config, section: {**thread.config.get(section, {}), **given}}
    assert thread.invoke({}, config)["item"] is True
    for snapshot in thread.history():
        assert snapshot.metadata.keys() - {"source", "step", "parents"} == set(ORDINARY_KEYS)


def test_a_secret_is_in_no_record_after_subgraphs_updates_forks_and_answers(rig):
    inner = rig.build("START>gate", gate=ask("pay")).compile()
    thread = rig.thread(rig.build("START>inner", inner=inner))
    extra = {"api_key": "hush-1", "user": "shown-1"}
    config = thread.where(**extra)
    thread.invoke({}, config, context={"password": "hush-2"})
    thread.update({"item": 1}, at=config)
    thread.answer("yes", config)
    thread.resume({"configurable": {**thread.before("inner")["configurable"], **extra}})
    store = thread.app.checkpointer.store
    stored = repr(list(all_records(store, thread.id)))
    assert "shown-1" in stored
    assert "hush" not in stored


def test_only_scalars_are_stored_and_an_update_inherits_none(rig):
    thread = rig.thread(rig.build("START>a"))
    config = thread.where(user="u1", sizes=[1], __private=1)
    thread.invoke({}, {**config, "tags": ["t"], "metadata": {"turn": 2, "step": 99}})
    own = {"source": "loop", "step": 1, "parents": {}}
    assert thread.state().metadata == {**own, "user": "u1", "turn": 2}
    thread.update({"item": 1})
    assert thread.state().metadata == {**own, "source": "update", "step": 2}
