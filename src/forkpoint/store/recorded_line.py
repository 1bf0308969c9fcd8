"""What the line that a replay follows read from the store and wrote to it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from forkpoint.codec import Image, pack
from forkpoint.storage.task_log import Accessed
from forkpoint.store.operations import Address, address_of

TaskPlace = tuple[str, int, str]
"""A node's name, the index of its task, and a path inside that."""

_GENERATED = re.compile("[0-9a-f-]{32,36}")


class LoggedAccess(NamedTuple):
    accessed: Accessed
    image: Image
    node: str
    step: int
    """The tick of the root graph's checkpoint that it was made at."""
    namespace: str
    checkpoint: int
    is_abandoned: bool = False
    """Made by an attempt that was abandoned."""

    @property
    def address(self) -> Address:
        return address_of(self.image["request"])

    @property
    def task(self) -> TaskPlace:
        return self.node, self.accessed.task, self.accessed.path

    def precedes(self, other: LoggedAccess) -> bool:
        """Whether this access certainly came first. Parallel tasks have no certain order."""
        if self.step != other.step or self.namespace != other.namespace:
            return self.step < other.step
        if self.checkpoint != other.checkpoint or self.accessed[:2] != other.accessed[:2]:
            return self.checkpoint < other.checkpoint
        return self.accessed.started < other.accessed.started


class RecordedLine:
    def __init__(self, accesses: Sequence[LoggedAccess] = (), start: int = 0) -> None:
        """`accesses` were made from the step at the tick `start`, and abandoned ones come last."""
        self.start = start
        self._writes = [each for each in accesses if each.accessed.is_write]
        self._whole_writes = [write for write in self._writes if write.accessed.is_whole]
        self._signatures = {signature(write.image["request"]) for write in self._whole_writes}
        self._reads: dict[bytes, list[LoggedAccess]] = {}
        for read in accesses:
            if read.accessed.is_whole and not read.accessed.is_write:
                self._reads.setdefault(pack(read.image["request"]), []).append(read)
        self._taken: set[int] = set()

    def take_read(self, request: Image, task: TaskPlace | None) -> LoggedAccess | None:
        """The next equal read, by this task if there is one. The last serves any further ones."""
        same = self._reads.get(pack(request), ())
        left = [read for read in same if id(read) not in self._taken]
        own = (read for read in left if read.task == task)
        used = (read for read in reversed(same) if not read.is_abandoned)
        if found := next(own, None) or next(iter(left), None) or next(used, None):
            self._taken.add(id(found))
        return found

    def skip(self, reads: Iterable[LoggedAccess]) -> None:
        """Pass over the answers to the reads that a branch made before it was resumed."""
        for read in reads:
            self.take_read(read.image["request"], read.task)

    def writes_of_call(self, started: int) -> list[LoggedAccess]:
        return [write for write in self._writes if started in write.accessed.calls]

    def writes_before(self, read: LoggedAccess) -> Mapping[Address, LoggedAccess]:
        """The last write of each item that the read came after."""
        return {write.address: write for write in self._whole_writes if write.precedes(read)}

    def has_written(self, request: Image) -> bool:
        return signature(request) in self._signatures

    def item_before_writes(self, address: Address) -> Image:
        """The item before this line first wrote it. None unless the line had read it by then."""
        first = next(write for write in self._whole_writes if write.address == address)
        items = (
            item
            for same in self._reads.values()
            for read in same
            if read.accessed.operation != "list_namespaces" and read.precedes(first)
            for item in read.image["result"]
        )
        return next((item for item in items if address_of(item) == address), None)


def signature(request: Image) -> bytes:
    """Equal for a write and its repeat, which has a key of its own if the node made one up."""
    is_generated = request["value"] is not None and _GENERATED.fullmatch(request["key"])
    return pack([request["namespace"], "" if is_generated else request["key"], request["value"]])
