"""Every number and marker of the stored format. Add to these tables; never change an entry.

An image is msgpack-native data. Any other type is a list that starts with a tag: a msgpack
extension value whose code is a `TypeTag` and whose data names the class.
"""

from typing import Final


class TypeTag:
    """Extension codes. Plain ints, because reading an enum member is slow on Python 3.11."""

    BIG_INT: Final = 0  # Not a tag: the data is a signed big-endian integer.

    # [tag, *items]
    TUPLE: Final = 1
    SET: Final = 2
    FROZENSET: Final = 3
    DEQUE: Final = 4  # The data is maxlen in decimal, or empty.

    # [tag, key, value, key, value, ...]
    DICT: Final = 5  # Only for dicts with a key that is not a str.
    ORDERED_DICT: Final = 6
    COUNTER: Final = 7
    DEFAULT_DICT: Final = 8  # The data names the factory.

    # [tag, *arguments]
    LIBRARY: Final = 9  # The data names a row of `library.ROWS`.
    CUSTOM: Final = 10  # One argument: what the registered encoder returned.

    # [tag, {key: value}], with keys as in `Mark`
    MESSAGE: Final = 11
    DATACLASS: Final = 12
    MODEL: Final = 13
    MODEL_V1: Final = 14
    NAMED_TUPLE: Final = 15
    ENUM: Final = 16
    SUBCLASS: Final = 17
    EXCEPTION: Final = 18
    OBJECT: Final = 19


MAPPING_KINDS: Final = frozenset(
    {TypeTag.DICT, TypeTag.ORDERED_DICT, TypeTag.COUNTER, TypeTag.DEFAULT_DICT}
)


class Mark:
    """Keys of an object's record. A key with no prefix is a field that the class declares."""

    ATTRIBUTE: Final = "+"  # Prefix of an instance attribute that is not a field.
    EXTRA: Final = "*"  # Prefix of a Pydantic extra.
    PRIVATE: Final = "!"  # Prefix of a Pydantic private attribute.
    NOTE: Final = "."  # Prefix of the keys below.
    PREFIXES: Final = ("+", "*", "!", ".")

    CONTENT: Final = ".content"  # What a subclass of a built-in type holds as that type.
    UNSET: Final = ".unset"  # Stored names that are not in Pydantic's fields_set, one a line.
    ABSENT: Final = ".absent"  # Declared fields that the instance lacks, one a line.
    OWN_DICT: Final = ".own_dict"  # The instance is its own __dict__.


class Op:
    """The first item of an edit. The second is a path of dict keys and list positions."""

    SET: Final = 0  # [SET, path, image]
    DELETE: Final = 1  # [DELETE, path], of a dict key
    APPEND: Final = 2  # [APPEND, path, tail], to a list, str or bytes
    # [ARRANGE, path, pieces] rebuilds a list, str, bytes or dict. Two ints in a row copy a run
    # (start, count) of the old one. Any other piece is a literal of the target's type.
    ARRANGE: Final = 3
