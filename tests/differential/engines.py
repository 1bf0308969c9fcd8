"""The public names of either engine, so that one program can be written for both."""

from importlib import import_module
from types import SimpleNamespace

_NAMES = {
    "cache.memory": "InMemoryCache",
    "channels": "AnyValue BinaryOperatorAggregate DeltaChannel EphemeralValue LastValue Topic "
    "UntrackedValue",
    "checkpoint.memory": "MemorySaver",
    "config": "get_config get_store get_stream_writer",
    "constants": "TAG_HIDDEN TAG_NOSTREAM",
    "errors": "GraphDrained GraphRecursionError InvalidUpdateError NodeError NodeTimeoutError",
    "func": "entrypoint task",
    "graph": "END START MessagesState StateGraph add_messages",
    "managed": "IsLastStep RemainingSteps",
    "runtime": "RunControl Runtime get_runtime",
    "types": "CachePolicy Command Overwrite RetryPolicy Send StateUpdate TimeoutPolicy interrupt",
}


def _load(package):
    found = {
        name: getattr(import_module(f"{package}.{module}"), name)
        for module, names in _NAMES.items()
        for name in names.split()
    }
    return SimpleNamespace(name=package, **found)


REFERENCE, OURS = _load("langgraph"), _load("forkpoint")
