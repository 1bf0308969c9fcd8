"""A stored context leaves out a secret wherever it is nested, and keeps what is beside it."""

from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, PostgresDsn, PrivateAttr

from forkpoint.engine.stored_context import stored_context

ADDRESS = "postgres://app:HUSH@db/shop"


class Database(BaseModel):
    where: PostgresDsn


class Client(BaseModel):
    region: str = "eu"
    _api_key: str = PrivateAttr("HUSH")


@dataclass
class Account:
    token: str

    def __post_init__(self):
        self.headers = {"Authorization": self.token}


@pytest.mark.parametrize(
    "value",
    [
        [("Authorization", "HUSH")],
        [[b"x-api-key", b"HUSH"]],
        [{"name": "API_KEY", "value": "HUSH"}],
        ["serve", "--password", "HUSH"],
        {b"authorization": b"HUSH"},
        {ADDRESS: 1},
        deque([{"password": "HUSH"}]),
        SimpleNamespace(password="HUSH"),
        Database(where=ADDRESS),
        Client(),
        Account("HUSH"),
        ADDRESS.encode(),
        "sk-" + "HUSH" * 6,
        "Authorization: Bearer HUSH",
        "-----BEGIN PRIVATE KEY-----\nHUSH",
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_nested_secret_is_left_out(value):
    stored = stored_context({"tenant": "acme", "extra": value}, True)
    assert "HUSH" not in repr(stored)
    assert stored.value["tenant"] == "acme"
    assert stored.left_out[0].startswith("extra")


def test_the_runs_own_context_keeps_its_secrets():
    account, client = Account("HUSH"), Client()
    stored_context([account, client], True)
    assert (account.headers, client._api_key) == ({"Authorization": "HUSH"}, "HUSH")
