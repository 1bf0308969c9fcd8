"""Takes the race out of failures.

A failure stops its siblings wherever they have got to. So a node that is about to fail first waits
until everything else is at rest, and several such nodes go in the order of their names.
"""

import asyncio
import time


class Turnstile:
    def __init__(self, patience):
        self._patience = patience
        self._waiting = []
        self.moves = 0

    def wait(self, name):
        self._waiting.append(name)
        calm = 0
        while calm < 2 * self._patience:
            before = time.process_time() - time.thread_time(), self.moves
            time.sleep(0.001)
            busy = time.process_time() - time.thread_time() - before[0] > 0.0002
            resting = not busy and self.moves == before[1]
            calm = calm + 1 if resting and name == min(self._waiting) else 0
        self.moves += 1
        self._waiting.remove(name)

    async def await_turn(self, name):
        self._waiting.append(name)
        try:
            calm = 0
            while calm < 60 * self._patience:
                before = self.moves
                await asyncio.sleep(0.0001 if self._patience > 1 and calm % 20 == 0 else 0)
                calm = calm + 1 if self.moves == before and name == min(self._waiting) else 0
        finally:
            self.moves += 1
            self._waiting.remove(name)
