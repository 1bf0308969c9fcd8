"""Where chunks go: from any thread into a queue, and from there to the consumer."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from forkpoint.engine.driver.effects import Emit, Program
from forkpoint.storage.leases import Lease, current_caller


class Chunk(NamedTuple):
    namespace: tuple[str, ...]
    mode: str
    data: Any


class Sink:
    """One consumer. With `deliver`, chunks go there at once instead of into the queue."""

    def __init__(
        self,
        modes: Collection[str],
        subgraphs: bool,
        deliver: Callable[[Chunk], None] | None = None,
    ) -> None:
        self.modes = frozenset(modes)
        self.subgraphs = subgraphs
        self.queue: deque[Chunk] = deque()
        self.held: list[Chunk] = []
        self.wake: Callable[[], None] | None = None
        self._deliver = deliver

    def put(self, chunk: Chunk, hold: bool = False) -> None:
        if self._deliver:
            self._deliver(chunk)
        elif hold:
            self.held.append(chunk)
        else:
            self.queue.append(chunk)
            if wake := self.wake:
                wake()


class Streams:
    """The consumers of one frame's chunks."""

    def __init__(
        self,
        sinks: Sequence[Sink] = (),
        own: Sink | None = None,
        present: Callable[[Chunk], Any] = lambda chunk: chunk,
    ) -> None:
        self.sinks = sinks
        self.own = own
        """The sink that this frame's program empties."""
        self.modes = frozenset().union(*[sink.modes for sink in sinks])
        self.live = False
        """Whether chunks can come while a node runs, so that it must not run inline."""
        self._present = present

    def emit(self, namespace: str, mode: str, data: Any, hold: bool = False) -> None:
        """Send a chunk. With `hold` it waits for the step's end, since a consumer may resume."""
        if mode in self.modes:
            chunk = Chunk(tuple(namespace.split("|")) if namespace else (), mode, data)
            for sink in self.sinks:
                if mode in sink.modes:
                    sink.put(chunk, hold and (sink is not self.own))

    def release_held(self) -> None:
        if self.own and self.own.held:
            self.own.queue.extend(self.own.held)
            self.own.held = []

    def flush(self, lease: Lease | None) -> Program[None]:
        """Hand over what is queued. `lease` may be taken over while the consumer has control."""
        if self.own is None:
            return
        queue = self.own.queue
        # Only what is there now: a node that never stops writing must not hold up the step.
        for _ in range(len(queue)):
            chunk = Emit(self._present(queue.popleft()))
            if lease is None:
                yield chunk
                continue
            lease.suspended = current_caller(), time.monotonic()
            try:
                yield chunk
            finally:
                lease.suspended = None
            lease.check()
        if queue and self.own.wake:
            self.own.wake()
