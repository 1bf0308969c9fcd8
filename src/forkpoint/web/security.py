"""Who may talk to the server. Any site that the user visits can send requests to a local port."""

from __future__ import annotations

import hmac
import ipaddress
import re
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LOCAL = "127.0.0.1"
LARGEST_BODY = 1 << 20
SHORTEST_TOKEN = 16

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::(\d{1,5}))?")
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}

Refuse = Callable[[Request, int, str], Response]


@dataclass(frozen=True)
class Access:
    """The address to listen on, and what a visitor must show."""

    host: str = LOCAL
    token: str | None = None
    names: tuple[str, ...] = ()
    """Host names to accept, besides localhost and the address itself."""

    def __post_init__(self) -> None:
        if self.token is None and self.address != LOCAL:
            raise ValueError(
                f"Listening on {self.host!r} requires a token, since the page shows every thread's "
                "state. Set FORKPOINT_UI_TOKEN or --token to a long random text."
            )
        if self.token is not None and len(self.token) < SHORTEST_TOKEN:
            raise ValueError(f"The token is too short. Use at least {SHORTEST_TOKEN} characters.")

    @property
    def address(self) -> str:
        return LOCAL if self.host == "localhost" else self.host

    def knows(self, name: str) -> bool:
        """An unknown name may be another site's, pointed at this machine (DNS rebinding)."""
        if name in {"localhost", LOCAL, "::1", *map(str.lower, (self.host, *self.names))}:
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return self.address != LOCAL


class Guard:
    """ASGI middleware that applies an Access, and adds the security headers to every response."""

    def __init__(self, app: ASGIApp, access: Access, refuse: Refuse) -> None:
        self._app, self._access, self._refuse = app, access, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers["cache-control"] = "no-cache" if _is_static(request) else "no-store"
            await send(message)

        request = Request(scope, receive)
        answer = self._check_host(request) or self._check_token(request)
        if answer is None and request.method not in ("GET", "HEAD"):
            answer = self._check_origin(request)
            if answer is None:
                try:
                    body = await _read(request)
                except ClientDisconnect:
                    return None
                if body is None:
                    answer = self._refuse(request, 413, "A request may be at most 1 MB.")
                else:
                    receive = _replaying(body, receive)
        return await (answer or self._app)(scope, receive, send_guarded)

    def _check_host(self, request: Request) -> Response | None:
        found = _HOST.fullmatch(request.headers.get("host", "").lower())
        if found and self._access.knows(found[1] or found[2]):
            return None
        return self._refuse(
            request, 421, "This server does not go by that name. To accept it, add --allow-host."
        )

    def _check_token(self, request: Request) -> Response | None:
        if self._access.token is None or _is_static(request):
            return None
        # Cookies ignore ports, so two servers on one machine need two names.
        cookie = f"forkpoint-{_digest(request.headers['host'])[:8]}"
        expected, given = _digest(self._access.token), request.query_params.get("token")
        if given is not None and hmac.compare_digest(_digest(given), expected):
            # The token leaves the address bar, from which people copy links.
            url = request.url.remove_query_params("token")
            page = url.path if url.path in ("/thread", "/compare", "/api") else "/"
            welcome = RedirectResponse(f"{page}?{url.query}".removesuffix("?"), 303)
            welcome.set_cookie(cookie, expected, httponly=True, samesite="lax")
            return welcome
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        shown = (_digest(bearer), request.cookies.get(cookie, ""))
        if any(hmac.compare_digest(each.encode(), expected.encode()) for each in shown):
            return None
        problem = "This server requires its token." if given is None else "That token is wrong."
        return self._refuse(request, 401, problem)

    def _check_origin(self, request: Request) -> Response | None:
        headers = request.headers
        own = [f"{scheme}://{headers['host']}" for scheme in ("http", "https")]
        is_own = headers.get("origin", own[0]) in own
        if not is_own or headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
            return self._refuse(request, 403, "Another site may not change anything here.")
        # A form cannot send this type, and a foreign script must ask first, and is not answered.
        if headers.get("content-type", "").partition(";")[0].strip() != "application/json":
            return self._refuse(request, 415, "Send the body as application/json.")
        return None


def _is_static(request: Request) -> bool:
    return bool(request.scope["path"].startswith("/static/"))


def _digest(text: str) -> str:
    return sha256(text.encode(errors="surrogatepass")).hexdigest()


async def _read(request: Request) -> bytes | None:
    """The body, or None if it is too large. A chunked request declares no length, so count."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > LARGEST_BODY:
            return None
    return bytes(body)


def _replaying(body: bytes, receive: Receive) -> Receive:
    waiting: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        return waiting.pop() if waiting else await receive()

    return receive_again
