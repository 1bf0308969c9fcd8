"""The stand-in for a stored object whose class is not available."""

from typing import Any

from forkpoint.codec.image import Image, equal, pack


class Placeholder:
    """A stored object that was not rebuilt. It can be shown, compared and stored again.

    `name` is the stored name of its class. `data` is a dict of its fields, or what its encoder
    returned. Storing a placeholder writes the original object, whatever was done to `data`.
    """

    __slots__ = ("data", "image", "name")

    def __init__(self, name: str, data: Any, image: Image) -> None:
        self.name = name
        self.data = data
        self.image = image

    def __repr__(self) -> str:
        return f"Placeholder({self.name!r}, {self.data!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Placeholder) and equal(self.image, other.image)

    def __hash__(self) -> int:
        return hash(pack(self.image))
