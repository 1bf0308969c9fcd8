"""Reading annotations that may use names which exist only for a type checker."""

from __future__ import annotations

import inspect
import sys
from typing import Any

# From Python 3.14, reading an annotation evaluates it, and by default a missing name raises.
if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    def signature_of(function: Any) -> inspect.Signature:
        return inspect.signature(function, annotation_format=Format.FORWARDREF)

    def annotations_of(owner: Any) -> dict[str, Any]:
        return get_annotations(owner, format=Format.FORWARDREF) if callable(owner) else {}

else:

    def signature_of(function: Any) -> inspect.Signature:
        return inspect.signature(function)

    def annotations_of(owner: Any) -> dict[str, Any]:
        return inspect.get_annotations(owner) if callable(owner) else {}
