"""Turn live values into immutable images, and images into bytes and small edits.

`freeze` and `thaw` are the only steps that know types. `pack`, `diff` and `patch` see plain data,
so a database can be read and compared without the application's classes. A `Mirror` freezes one
state key again and again at the cost of what changed.
"""

from forkpoint.storage.values.classes import Classes
from forkpoint.storage.values.diffing import diff
from forkpoint.storage.values.freezing import freeze, freeze_together
from forkpoint.storage.values.image import ATOMS, Image, equal, pack, unpack
from forkpoint.storage.values.mirror import Mirror
from forkpoint.storage.values.patching import patch
from forkpoint.storage.values.placeholder import Placeholder
from forkpoint.storage.values.registry import register_type
from forkpoint.storage.values.thawing import thaw

__all__ = [
    "ATOMS",
    "Classes",
    "Image",
    "Mirror",
    "Placeholder",
    "diff",
    "equal",
    "freeze",
    "freeze_together",
    "pack",
    "patch",
    "register_type",
    "thaw",
    "unpack",
]
