"""Offline stand-ins for the services that a real agent would pay for.

Each is an `@task`, so its result is recorded. The same arguments always give the same result.
"""

from __future__ import annotations

import re
import zlib
from typing import Any

from forkpoint.func import task

_INBOX = {
    "msg-1": "Invoice R-2207 from Example GmbH, for order PO-88, in EUR:\n"
    "Rack server: 1.249,00\nRail kit: 89,50\nShipping: 24,90",
    "msg-2": "Invoice R-2208 from Example GmbH, for order PO-91, in EUR:\n"
    "Patch cables: 42,00\nShipping: 6,90",
}
_VENDORS = {"Example GmbH": "V-104"}
_ORDER_TOTALS = {"PO-88": 1363.40, "PO-91": 48.90}
_DOLLARS_PER = {"EUR": 1.08}

_HEADING = re.compile(
    r"Invoice (?P<number>\S+) from (?P<vendor>.+), for order (?P<order>\S+), in (?P<currency>\w+)"
)


@task
def mailbox(email_id: str) -> str:
    if email_id not in _INBOX:
        raise LookupError(f"There is no email {email_id!r}. The inbox has: {', '.join(_INBOX)}.")
    return _INBOX[email_id]


@task
def model_extract(email: str) -> dict[str, Any]:
    heading, *lines = email.splitlines()
    if (found := _HEADING.match(heading)) is None:
        raise ValueError("The email holds no invoice.")
    return {**found.groupdict(), "lines": dict(line.split(": ") for line in lines)}


@task
def model_classify(items: list[str]) -> str:
    return "IT hardware" if any("server" in item for item in items) else "IT supplies"


@task
def model_write(invoice: str, payment: str) -> str:
    return f"Thank you. Invoice {invoice} is approved, as payment {payment}."


@task
def vendor_registry(name: str) -> str:
    return _VENDORS[name]


@task
def order_system(order: str) -> float:
    return _ORDER_TOTALS[order]


@task
def exchange_rates(currency: str) -> float:
    return _DOLLARS_PER[currency]


@task
def bank(vendor_id: str, invoice: str, dollars: float) -> str:
    return f"PAY-{zlib.crc32(f'{vendor_id} {invoice} {dollars}'.encode()) % 10000:04}"
