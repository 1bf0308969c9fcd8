"""What a client sends to a worker, and what comes back, in the value codec."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from forkpoint.codec import Classes, freeze, pack, thaw, unpack
from forkpoint.engine.langgraph_values import native
from forkpoint.errors import EmptyInputError, UnknownInterruptError, UnknownThreadError
from forkpoint.graph import config_dict
from forkpoint.storage.reader import ThreadReader
from forkpoint.types import Command, Interrupt, Send

_QUESTION_ID = re.compile("[0-9a-f]{32}")
_RESERVED = ("thread_id", "checkpoint_id", "checkpoint_ns", "checkpoint_map")


class Submission(NamedTuple):
    input: Any
    """None, or the update of a Command, if the run continues the thread."""
    config: dict[str, Any]
    context: Any
    is_command: bool = False
    goto: Sequence[Any] = ()
    """Names, and the [node, arg, timeout] of each Send."""
    answers: Mapping[str, Any] | None = None
    """By question id."""

    @classmethod
    def of(cls, input: Any, config: config_dict.Config | None, context: Any) -> Submission:
        """Encode a run's input. A Command's resume value is added later, by `bind`."""
        input, merged = native(input), config_dict.merge(config)
        if reserved := [key for key in _RESERVED if key in merged["configurable"]]:
            raise ValueError(
                f"A submitted config cannot set {reserved[0]!r}: the run begins at the head of "
                "the thread that it is submitted to."
            )
        if not isinstance(input, Command):
            return cls(input, merged, context)
        if not (has_answer(input) or input.update is not None or input.goto):
            raise EmptyInputError("This Command has no resume, update or goto to submit.")
        targets = [input.goto] if isinstance(input.goto, str | Send) else input.goto
        goto = [[to.node, to.arg, to.timeout] if isinstance(to, Send) else to for to in targets]
        return cls(input.update, merged, context, True, goto)

    def given(self) -> Any:
        """The argument for the graph."""
        if not self.is_command:
            return self.input
        goto = [
            to if isinstance(to, str) else Send(to[0], to[1], timeout=to[2]) for to in self.goto
        ]
        if self.answers is None:
            return Command(update=self.input, goto=goto)
        return Command(update=self.input, goto=goto, resume=self.answers)

    def packed(self) -> bytes:
        return pack({k: freeze(v, f"the run's {k}") for k, v in self._asdict().items()})

    @classmethod
    def unpacked(cls, data: bytes, classes: Classes) -> Submission:
        return cls(**thaw(unpack(data), classes, strict=True))


def has_answer(input: Any) -> bool:
    input = native(input)
    return isinstance(input, Command) and hasattr(input, "_answers")


def bind(reader: ThreadReader, resume: Any) -> dict[str, Any]:
    """Key a resume value by the id of the open interrupt, so that no later one receives it."""
    if isinstance(resume, dict) and resume and all(map(_is_question_id, resume)):
        return resume
    head = reader.find("", None)
    if head is None:
        raise UnknownThreadError(
            f"There is no thread {reader.thread_id!r} to resume. Check the id and the database."
        )
    ids = [question.id for question in head.log.open_questions().values()]
    if len(ids) == 1:
        return {ids[0]: resume}
    advice = f"Say which one the answer is for: {', '.join(ids)}." if ids else "Wait for its pause."
    raise UnknownInterruptError(
        f"Thread {reader.thread_id!r} has {len(ids) or 'no'} open questions. {advice}",
        reason="ambiguous" if ids else "stale",
        pending_ids=ids,
    )


def answering(question: str | None, answer: Any) -> Command[Any]:
    if question is None:
        return Command(resume=answer)
    if not _is_question_id(question):
        raise ValueError(f"A question's id is 32 hex digits, as in Interrupt.id, not {question!r}.")
    return Command(resume={question: answer})


def _is_question_id(key: object) -> bool:
    return isinstance(key, str) and _QUESTION_ID.fullmatch(key) is not None


def pack_result(value: Any, interrupts: Sequence[Interrupt]) -> bytes:
    questions = [[asked.value, asked.id, asked.response_schema] for asked in interrupts]
    return pack(freeze([value, questions], "the run's result"))


def unpack_result(data: bytes) -> tuple[Any, tuple[Interrupt, ...]]:
    """An object whose class is not loaded here reads as a Placeholder."""
    value, questions = thaw(unpack(data), Classes())
    return value, tuple(Interrupt(*fields) for fields in questions)
