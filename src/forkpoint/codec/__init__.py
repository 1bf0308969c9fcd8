"""Turn live values into immutable images, and images into bytes and small edits.

`freeze` and `thaw` are the only steps that know types. `pack`, `diff` and `patch` see plain data,
so a database can be read and compared without the application's classes. A `Mirror` freezes one
state key again and again at the cost of what changed.
"""

from forkpoint.codec.class_lookup import Classes
from forkpoint.codec.decoder import thaw
from forkpoint.codec.diff_images import diff
from forkpoint.codec.edit_tracker import Mirror
from forkpoint.codec.encoder import freeze, freeze_together
from forkpoint.codec.image import ATOMS, Image, Placeholder, equal, pack, unpack
from forkpoint.codec.patch_images import patch
from forkpoint.codec.registry import register_type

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
