"""Names for leases, from which another process on the machine can tell if the owner has died."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from functools import cache

from forkpoint.storage.records import digest


def new_lease_id() -> str:
    """Never reused, so a lease that was lost can never pass for the holder again."""
    return f"{_process(os.getpid())}/{os.urandom(8).hex()}"


def is_from_this_process(lease: str) -> bool:
    return lease.rpartition("/")[0] == _process(os.getpid())


def owner_has_died(lease: str) -> bool:
    """True only when that is certain. Otherwise the lease has to run out."""
    machine, pid, started, _ = [*lease.split("/"), "", "", ""][:4]
    if machine != _machine() or not pid.isdecimal() or sys.platform == "win32":
        return False
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass  # Alive, under another user.
    return _start_time(int(pid)) not in ("", started)


@cache
def _process(pid: int) -> str:
    return f"{_machine()}/{pid}/{_start_time(pid)}"


@cache
def _machine() -> str:
    """Equal for two processes only if they see the same process ids."""
    import platform

    # Host names repeat. A process that cannot name its boot shares a machine with no other.
    return digest(f"{platform.node()} {_boot() or os.urandom(8).hex()}", 6).hex()


def _boot() -> str:
    """The system's random name for this boot and its process ids, or "" if it has none."""
    with suppress(OSError, ImportError, AttributeError):
        if sys.platform == "linux":
            with open("/proc/sys/kernel/random/boot_id") as file:
                return f"{file.read()} {os.readlink('/proc/self/ns/pid')}"
        if sys.platform == "darwin":
            from ctypes import CDLL, byref, c_size_t, create_string_buffer

            name, size = create_string_buffer(64), c_size_t(64)
            CDLL(None).sysctlbyname(b"kern.bootsessionuuid", name, byref(size), None, c_size_t(0))
            return name.value.hex()
    return ""


def _start_time(pid: int) -> str:
    """Tells a process from a later one with its id; empty where the system does not say."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return ""
    # A zombie has ended, although its parent has not collected it yet.
    return "ended" if fields[0] in b"ZX" else fields[19].decode()
