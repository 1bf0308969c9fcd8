"""Graphs with something to look at, and a server on loopback."""

import http.client
import json
import operator
import threading
from contextlib import contextmanager, suppress
from typing import Annotated, NamedTuple, TypedDict
from urllib.parse import urlencode

from forkpoint.demo import agent
from forkpoint.types import interrupt
from forkpoint.web.server import Server
from support.graphs import in_sequence

SERVER_PRICE = 'amounts["Rack server"]'


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    data: object
    count: int


def chain(*nodes, **named):
    return in_sequence(State, {node.__name__: node for node in nodes} | named)


def counting(steps):
    builder = chain(tick=lambda state: {"count": state.get("count", 0) + 1})
    return builder.add_conditional_edges("tick", lambda s: "tick" if s["count"] < steps else [])


def how_many(state):
    return {"count": interrupt("How many?", response_schema=int)}


def ship(state):
    return {"log": [interrupt("Ship it?")]}


def run(builder, saver, thread, given=None):
    """The compiled graph, after a run that may have failed."""
    graph = builder.compile(saver)
    with suppress(ValueError):
        graph.invoke(given or {"log": []}, {"configurable": {"thread_id": thread}})
    return graph


def invoices(saver):
    run(agent.builder, saver, "paid", {"email_id": "msg-2"})
    return run(agent.builder, saver, "broken", {"email_id": "msg-1"})


def click(page, name):
    page.get_by_role("button", name=name, exact=True).click()


class Reply(NamedTuple):
    status: int
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Site(NamedTuple):
    port: int

    def url(self, page="", **query):
        return f"http://127.0.0.1:{self.port}/{page}?{urlencode(query)}".removesuffix("?")

    def send(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        try:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())
        finally:
            connection.close()

    def get(self, name, **query):
        return self.send("GET", f"/api/{name}?{urlencode(query)}")

    def post(self, name, body, **headers):
        headers = {"content-type": "application/json", **headers}
        return self.send("POST", f"/api/{name}", json.dumps(body), headers)

    def branches(self, thread):
        found = self.get("pulse", thread=thread).json["branches"]
        return {branch["name"]: branch["status"] for branch in found}


@contextmanager
def serving(saver, app=None, access=None, url=None, defaults=None, port=0):
    server = Server(saver, app, access, port, name="threads.db", url=url, defaults=defaults)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        yield Site(server.port)
    finally:
        server.stop()
        thread.join()
