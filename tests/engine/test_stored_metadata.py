"""Which parts of a config go into checkpoints."""

import pytest

from forkpoint.storage.retention import all_records
from support.calling_styles import ask

SECRET_KEYS = [
    "api_key", "apiKey", "OPENAI_API_KEY", "x-api-key", "anthropic_key", "token", "access_token",
    "refreshToken", "client_secret", "password", "db_passwd", "authorization", "credentials",
    "cookie", "private_key", "dsn", "api_tokens", "token_v2", "openaikey",
    "openai_key_2", "stripeKey2", "STRIPE_KEY_PROD", "token2", "pwd1", "openai_key_for_tests",
]  # fmt: skip
ORDINARY_KEYS = ["user_id", "model", "max_tokens", "token_limit", "author", "keyword", "cache_key"]
ORDINARY_KEYS += ["cache_key_2", "key_name", "max_tokens_2", "gpt4"]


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


def test_values_that_hold_a_secret_are_left_out(rig):
    secret = [
        "host=db user=app password=hush", "host=db password = 'hush'", "Server=db;Pwd=hush;",
        "AccountName=a;AccountKey=hush==", "https://api.invalid/v1?x=1&api_key=hush",
        "https://api.invalid/#access_token=hush", "https://blob.invalid/a?sv=1&sig=hush",
        "postgresql://app@server:hush@db/app", "https://hush@git.invalid/repo", "Bearer hush",
        "https://a.invalid/?next=https%3A%2F%2Fb.invalid%2F%3Ftoken%3Dhush", '{"password": "hush"}',
        "app:hush@tcp(db:3306)/app", "jdbc:oracle:thin:app/hush@db",
    ]  # fmt: skip
    plain = [
        "host=db user=app", "postgresql://app@db:5432/app", "https://a.invalid/?max_tokens=5&q=key",
        "ada@example.invalid", "Never tell anyone the password.",
    ]  # fmt: skip
    thread = rig.thread(rig.build("START>a"))
    thread.invoke({}, thread.where(**{f"item{n}": v for n, v in enumerate(secret + plain)}))
    assert [v for k, v in thread.state().metadata.items() if k.startswith("item")] == plain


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
