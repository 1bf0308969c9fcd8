"""Who the server answers. Everything here listens and connects on 127.0.0.1 only."""

import pytest

from forkpoint.checkpoint.memory import MemorySaver
from forkpoint.web.security import LARGEST_BODY, Access
from support.web import invoices, serving

TOKEN = "a-token-for-these-tests"
REPLAY = {"place": "paid@0", "name": "again"}


@pytest.fixture(scope="module")
def site():
    saver = MemorySaver()
    with serving(saver, invoices(saver), Access(names=("debugger.test",))) as site:
        yield site


@pytest.mark.parametrize("host", ["127.0.0.1:1", "localhost", "[::1]:9000", "Debugger.test:80"])
def test_its_own_names_are_accepted_on_any_port(site, host):
    assert site.send("GET", "/api/threads", headers={"host": host}).status == 200


@pytest.mark.parametrize(
    "host", ["other.test", "localhost.other.test", "a@localhost", "127.0.0.9", ""]
)
def test_a_foreign_host_header_is_refused(site, host):
    for path in ("/", "/api/threads", "/static/base.css"):
        reply = site.send("GET", path, headers={"host": host})
        assert reply.status == 421
        assert b"threads.db" not in reply.body


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "http://other.test"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "same-site"}, 403),
        ({"content-type": "text/plain"}, 415),
    ],
)
def test_a_write_from_another_origin_changes_nothing(site, headers, status):
    assert site.post("replay", REPLAY, **headers).status == status
    assert site.branches("paid") == {"main": "done"}


def test_a_large_request_is_refused_whether_or_not_it_declares_its_length(site):
    body, headers = b" " * (LARGEST_BODY + 1), {"content-type": "application/json"}
    assert site.send("POST", "/api/fork", body, headers).status == 413
    assert site.send("POST", "/api/fork", iter([body]), headers).status == 413


@pytest.mark.parametrize("path", ["/", "/api", "/api/threads", "/static/logo.svg", "/nothing"])
def test_every_response_has_a_strict_policy(site, path):
    headers = site.send("GET", path).headers
    assert headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
    assert "unsafe" not in headers["content-security-policy"]
    assert headers["x-content-type-options"] == "nosniff"
    assert "access-control-allow-origin" not in headers


def test_any_other_address_requires_a_long_token():
    with pytest.raises(ValueError, match="requires a token"):
        Access("127.0.0.2")
    with pytest.raises(ValueError, match="too short"):
        Access("127.0.0.2", "secret")
    access = Access("127.0.0.2", TOKEN)
    assert access.knows("127.0.0.3")
    assert not access.knows("other.test")


def test_the_token_is_asked_for_and_then_kept_in_a_cookie(serve):
    saver = MemorySaver()
    site = serve(saver, invoices(saver), Access(token=TOKEN))
    for path in ("/", "/api/threads", "/api/openapi.json", "/?token=wr%C3%B6ng"):
        assert site.send("GET", path).status == 401
    assert site.post("replay", REPLAY).status == 401
    assert site.post("replay", REPLAY, authorization=f"Bearer {TOKEN}").status == 202

    welcome = site.send("GET", f"/thread?id=paid&token={TOKEN}")
    assert (welcome.status, welcome.headers["location"]) == (303, "/thread?id=paid")
    cookie = welcome.headers["set-cookie"]
    assert "HttpOnly" in cookie
    assert TOKEN not in cookie
    assert site.send("GET", "/", headers={"cookie": cookie.partition(";")[0]}).status == 200
