"""A Chat Completions server on loopback, whose replies come from a Python function."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Call(NamedTuple):
    """A tool call for the model to make."""

    name: str
    arguments: dict


class FakeOpenAI:
    """Use it in a `with`, and give `url` to the client as its base URL.

    `script` gets the JSON body of a request, and returns a text, a Call, or a list of those. If it
    raises, the response is a 400, which clients do not retry. Ids are digests of the request, so
    equal requests get equal replies, in any process.
    """

    def __init__(self, script):
        self.script = script
        self.requests = []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.fake = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    @property
    def count(self):
        return len(self.requests)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


class _Handler(BaseHTTPRequestHandler):
    # Connections stay open, as a provider's do, so an async client is bound to its event loop.
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/chat/completions":
            return self._refuse(404, f"Only Chat Completions is served, not {self.path}.")
        self.server.fake.requests.append(request)
        try:
            completion = _completion(request, self.server.fake.script(request))
        except Exception as error:
            return self._refuse(400, f"The script raised {error!r}")
        if not request.get("stream"):
            return self._send(200, "application/json", json.dumps(completion))
        with_usage = (request.get("stream_options") or {}).get("include_usage")
        events = [*map(json.dumps, _chunks(completion, with_usage)), "[DONE]"]
        return self._send(200, "text/event-stream", "".join(f"data: {e}\n\n" for e in events))

    def _refuse(self, status, message):
        self._send(status, "application/json", json.dumps({"error": {"message": message}}))

    def _send(self, status, kind, text):
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def _completion(request, reply):
    parts = reply if isinstance(reply, list) else [reply]
    asked = json.dumps([request["messages"], request.get("tools")], sort_keys=True)
    digest = hashlib.sha256(asked.encode()).hexdigest()[:16]
    text = "".join(part for part in parts if isinstance(part, str))
    calls = [
        {
            "id": f"call_{digest}_{index}",
            "type": "function",
            "function": {"name": part.name, "arguments": json.dumps(part.arguments)},
        }
        for index, part in enumerate(parts)
        if isinstance(part, Call)
    ]
    message = {"role": "assistant", "content": text or None}
    if calls:
        message["tool_calls"] = calls
    read = sum(len(text_of(earlier).split()) + 1 for earlier in request["messages"])
    written = len(text.split()) + 5 * len(calls)
    return {
        "id": f"chatcmpl-{digest}",
        "object": "chat.completion",
        "created": 0,
        "model": request["model"],
        "choices": [
            {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
        ],
        "usage": {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        },
    }


def _chunks(completion, with_usage):
    """Text comes a word at a time, and a call's arguments in two halves."""
    (choice,) = completion["choices"]
    message = choice["message"]
    deltas = [{"role": "assistant", "content": ""}]
    deltas += [{"content": word} for word in re.findall(r"\S+\s*|\s+", message["content"] or "")]
    for index, call in enumerate(message.get("tool_calls", ())):
        arguments = call["function"]["arguments"]
        half = len(arguments) // 2
        first = {**call, "function": {**call["function"], "arguments": arguments[:half]}}
        second = {"function": {"arguments": arguments[half:]}}
        deltas += [{"tool_calls": [{"index": index, **piece}]} for piece in (first, second)]
    chunk = {**completion, "object": "chat.completion.chunk", "usage": None}
    for delta in deltas:
        yield {**chunk, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    ending = {"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}
    yield {**chunk, "choices": [ending]}
    if with_usage:
        yield {**chunk, "choices": [], "usage": completion["usage"]}
