"""The errors that storage raises. Users import them from `forkpoint.errors`."""


class ForkpointError(Exception):
    """The base of every error that forkpoint adds to LangGraph's."""


class MissingExtraError(ForkpointError, ImportError):
    """An optional package is needed and not installed."""

    @classmethod
    def of(cls, feature: str, extra: str) -> "MissingExtraError":
        return cls(
            f"{feature} needs forkpoint's {extra!r} extra. "
            f"Install it with: pip install 'forkpoint[{extra}]'"
        )


class StorageError(ForkpointError):
    """The database refused or failed an operation. What was committed before is intact."""


class DamagedRecordError(StorageError):
    """Stored bytes are missing, fail their checksum or make no sense."""


class FormatVersionError(StorageError):
    """The database was written by a newer forkpoint, and was left untouched."""


class ThreadBusyError(ForkpointError):
    """Another writer held the thread for longer than the saver was willing to wait."""


class LeaseLostError(ThreadBusyError):
    """Another writer took the thread over, so this run stopped without writing."""


class UnknownThreadError(ForkpointError, ValueError):
    """No thread has this id."""


class UnimportedThreadError(ForkpointError):
    """The thread is only in LangGraph's tables, and has to be imported first."""


class UnknownCheckpointError(ForkpointError, ValueError):
    """The thread has no checkpoint with this id."""


class UnstorableValueError(ForkpointError, TypeError):
    """A value could not be read back exactly, so it was not written."""


class StoredClassError(ForkpointError, TypeError):
    """A stored object's class is unknown here, or no longer fits the stored fields."""
