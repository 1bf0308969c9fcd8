"""What the store tests share: a quick write, forked children, and a proxy that loses things."""

import os
import signal
import socket
import threading
import traceback
from contextlib import suppress

from forkpoint.storage.contract import Commit, Record, Span, Summary


def put(store, thread_id, *values):
    """Write a thread whose lane 0 holds `values`."""
    store.acquire(thread_id, "put", 60)
    records = [Record(0, n, data) for n, data in enumerate(values)]
    assert store.commit(Commit(thread_id, "put", 1, b"", records, Summary("done"), release=True))


def got(store, thread_id):
    return [record.data for record in store.read(thread_id, [Span(0)])[0]]


def remove(store, thread_id):
    store.acquire(thread_id, "remove", 60)
    assert store.delete(thread_id, "remove")


def fork(work, *arguments):
    """Run `work` in a child. The function returned waits, and says whether it succeeded."""
    if pid := os.fork():
        return lambda: os.waitpid(pid, 0)[1] == 0
    status = 1
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(90)
        work(*arguments)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def race(work, count):
    """Run work(0) to work(count - 1) in children that start together; say whether all succeeded."""
    gate, opener = os.pipe()
    children = [fork(lambda n: (os.read(gate, 1), work(n)), n) for n in range(count)]
    os.write(opener, bytes(count))
    outcomes = [child() for child in children]
    os.close(gate)
    os.close(opener)
    return all(outcomes)


class Proxy:
    """Stands between a client and the test's PostgreSQL server, and counts round trips."""

    _READY = b"Z\0\0\0\5"  # ReadyForQuery: the server sends it last, after committing.

    def __init__(self, server_port):
        self._target = ("127.0.0.1", server_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.round_trips = 0
        self.faults = 0
        self._fault = None
        threading.Thread(target=self._accept, daemon=True).start()

    def lose_answer(self, meanwhile=lambda: None):
        """Let the next request be applied, call `meanwhile`, then hang up without answering."""
        self._fault = ("answer", meanwhile)

    def hold_request(self, meanwhile=lambda: None):
        """Hang up on the next request without sending it on. `deliver` sends it late."""
        self._fault = ("request", meanwhile)

    def freeze(self, meanwhile):
        """Act as a client that reads no answer to its next request while `meanwhile` runs."""
        self._fault = ("freeze", meanwhile)

    def deliver(self):
        server, request = self._held
        with server:
            server.sendall(request)
            self._answer(server)

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with client, socket.create_connection(self._target) as server, suppress(OSError):
            # With trust authentication and no TLS, each small request has exactly one answer.
            while request := client.recv(1 << 16):
                (kind, meanwhile), self._fault = self._fault or (None, None), None
                self.faults += kind is not None
                if kind == "request":
                    self._held = (server.dup(), request)
                    meanwhile()
                    return
                server.sendall(request)
                if kind == "freeze":
                    meanwhile()
                answer = self._answer(server)
                self.round_trips += 1
                if kind == "answer":
                    meanwhile()
                    return
                client.sendall(answer)

    def _answer(self, server):
        answer = bytearray()
        while answer[-6:-1] != self._READY:
            if not (part := server.recv(1 << 16)):
                raise ConnectionResetError
            answer += part
        return answer
