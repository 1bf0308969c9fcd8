"""A server on loopback for OpenAI's two APIs and Anthropic's, answered by a Python function."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Call(NamedTuple):
    """A tool call for the model to make. Arguments that are text are sent as they are."""

    name: str
    arguments: dict | str


class Thought(NamedTuple):
    """Reasoning, which the Responses API and Anthropic's give unless they stream."""

    text: str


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
        self._server.socket.listen(1024)  # The default of 5 makes a crowd of clients wait.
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
        api = self.path.partition("?")[0].rpartition("/")[2]
        if api not in ("completions", *_OTHER_APIS):
            return self._refuse(404, f"Nothing is served at {self.path}.")
        self.server.fake.requests.append(request)
        try:
            completion = _completion(request, self.server.fake.script(request))
        except Exception as error:
            return self._refuse(400, f"The script raised {error!r}")
        if api in _OTHER_APIS:
            body, events = _OTHER_APIS[api](completion)
            if not request.get("stream"):
                return self._send(200, "application/json", json.dumps(body))
            text = "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events)
            return self._send(200, "text/event-stream", text)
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


def _json(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def _completion(request, reply):
    parts = reply if isinstance(reply, list) else [reply]
    messages = request.get("messages") or request["input"]
    asked = json.dumps([messages, request.get("tools")], sort_keys=True)
    digest = hashlib.sha256(asked.encode()).hexdigest()[:16]
    text = "".join(part for part in parts if isinstance(part, str))
    calls = [
        {
            "id": f"call_{digest}_{index}",
            "type": "function",
            "function": {"name": part.name, "arguments": _json(part.arguments)},
        }
        for index, part in enumerate(parts)
        if isinstance(part, Call)
    ]
    message = {"role": "assistant", "content": text or None}
    if calls:
        message["tool_calls"] = calls
    if thoughts := [part.text for part in parts if isinstance(part, Thought)]:
        message["reasoning_content"] = "".join(thoughts)
    read = sum(len(text_of(earlier).split()) + 1 for earlier in messages)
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


def _as_response(completion):
    """The body and the events of the Responses API."""
    message, usage, id = completion["choices"][0]["message"], completion["usage"], completion["id"]
    items = [
        {"type": "function_call", "id": f"fc_{c['id']}", "call_id": c["id"], **c["function"]}
        for c in message.get("tool_calls", ())
    ]
    if message["content"]:
        text = {"type": "output_text", "text": message["content"], "annotations": []}
        said = {"type": "message", "id": f"msg_{id}", "role": "assistant", "content": [text]}
        items.insert(0, {**said, "status": "completed"})
    body = {
        "id": f"resp_{id}",
        "object": "response",
        "created_at": 0,
        "model": completion["model"],
        "status": "completed",
        "output": items,
        "usage": {
            "input_tokens": usage["prompt_tokens"],
            "output_tokens": usage["completion_tokens"],
            "total_tokens": usage["total_tokens"],
        },
    }
    events = [("created", {"response": {**body, "output": [], "status": "in_progress"}})]
    for index, item in enumerate(items):
        at = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "message":
            events.append(("output_item.added", {**at, "item": {**item, "content": []}}))
            at["content_index"] = 0
            events.append(("content_part.added", {**at, "part": {**text, "text": ""}}))
            events.append(("output_text.delta", {**at, "delta": text["text"], "logprobs": []}))
        else:
            events.append(("output_item.added", {**at, "item": {**item, "arguments": ""}}))
            events.append(("function_call_arguments.delta", {**at, "delta": item["arguments"]}))
        events.append(("output_item.done", {**at, "item": item}))
    events.append(("completed", {"response": body}))
    if thought := message.get("reasoning_content"):
        summary = [{"type": "summary_text", "text": thought}]
        body = {**body, "output": [{"type": "reasoning", "id": "rs_1", "summary": summary}, *items]}
    return body, [
        {"type": f"response.{kind}", "sequence_number": number, **fields}
        for number, (kind, fields) in enumerate(events)
    ]


def _as_message(completion):
    """The body and the events of Anthropic's Messages API."""
    message, usage = completion["choices"][0]["message"], completion["usage"]
    blocks = [{"type": "text", "text": message["content"]}] if message["content"] else []
    for call in message.get("tool_calls", ()):
        name, given = call["function"]["name"], json.loads(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": given})
    counts = {"input_tokens": usage["prompt_tokens"], "output_tokens": usage["completion_tokens"]}
    ending = {"stop_reason": "tool_use" if message.get("tool_calls") else "end_turn"}
    start = {"id": completion["id"], "type": "message", "role": "assistant", "usage": counts}
    start["model"] = completion["model"]
    events = [{"type": "message_start", "message": {**start, "content": []}}]
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            empty, delta = {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            empty = {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        events += [
            {"type": "content_block_start", "index": index, "content_block": block | empty},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    events += [
        {"type": "message_delta", "delta": ending, "usage": counts},
        {"type": "message_stop"},
    ]
    if thought := message.get("reasoning_content"):
        blocks.insert(0, {"type": "thinking", "thinking": thought, "signature": "c2ln"})
    return {**start, **ending, "content": blocks}, events


_OTHER_APIS = {"responses": _as_response, "messages": _as_message}
