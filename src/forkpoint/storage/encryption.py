"""Encryption keys, and the form of an encrypted value.

A value is MARK, the key's id, a random nonce, and what AES-256-GCM makes of the data.
"""

from __future__ import annotations

import binascii
import codecs
import os
import re
from collections.abc import Sequence
from hashlib import sha256
from typing import TypeAlias

from forkpoint.errors import DamagedRecordError, EncryptionKeyError, MissingExtraError

EncryptionKey: TypeAlias = str | bytes | Sequence[str | bytes]

MARK = b"\xc1e"  # Neither a record nor msgpack starts with the first byte.
TEXT_MARK = "\x01"
"""Starts an encrypted value in a text column. Base64 follows."""

_KEY_BYTES, _ID_BYTES, _NONCE_BYTES = 32, 4, 12
_HEADER_BYTES = len(MARK) + _ID_BYTES
_BODY = _HEADER_BYTES + _NONCE_BYTES


class Keys:
    """The keys of one database. The first encrypts, and any of them decrypts."""

    def __init__(self, secrets: Sequence[bytes]) -> None:
        try:
            from cryptography.exceptions import InvalidTag
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        except ImportError as error:
            raise MissingExtraError.of("Encryption", "encryption") from error
        self.secrets = tuple(secrets)
        self._ciphers = {MARK + sha256(key).digest()[:_ID_BYTES]: AESGCM(key) for key in secrets}
        self._invalid = InvalidTag
        self.header, self._cipher = next(iter(self._ciphers.items()))
        """How a value under the first key starts."""
        self.ids = [header[len(MARK) :].hex() for header in self._ciphers]
        self.accepts_plain = False
        """True while the database says that it is not, or not yet wholly, encrypted."""

    @classmethod
    def parse(cls, given: EncryptionKey | None) -> Keys | None:
        """Text may hold several keys, separated by commas or white space."""
        if given is None:
            return None
        secrets: list[bytes] = []
        is_list = isinstance(given, Sequence) and not isinstance(given, str | bytes)
        for each in given if is_list else [given]:
            if not isinstance(each, str | bytes):
                raise TypeError(f"An encryption key is a str or bytes, not {type(each).__name__}.")
            if isinstance(each, bytes) and len(each) == _KEY_BYTES:
                secrets.append(each)
                continue
            text = _as_saved(each) if isinstance(each, bytes) else each
            secrets += map(_decoded, re.findall(r"[^\s,\"'\ufeff]+", text) or [""])
        return cls(secrets or [_decoded("")])

    def encrypt(self, data: bytes, context: bytes) -> bytes:
        """`context` says where the value belongs. It decrypts nowhere else."""
        nonce = os.urandom(_NONCE_BYTES)
        return self.header + nonce + self._cipher.encrypt(nonce, data, context)

    def decrypt(self, data: bytes, context: bytes, what: str = "A stored value") -> bytes:
        """`what` is the subject of an error's message."""
        if not is_encrypted(data):
            if self.accepts_plain:
                return data
            raise DamagedRecordError(
                f"{what} is not encrypted, so it cannot be trusted. If a process without the key "
                "wrote it, run `forkpoint rekey`."
            )
        if (cipher := self._ciphers.get(data[:_HEADER_BYTES])) is None:
            raise missing_key(what, [data[len(MARK) : _HEADER_BYTES].hex()], self)
        try:
            return cipher.decrypt(data[_HEADER_BYTES:_BODY], data[_BODY:], context)
        except (self._invalid, ValueError):
            raise DamagedRecordError(
                f"{what} was changed or moved after it was encrypted. Restore it from a backup."
            ) from None

    def keyed_digest(self, data: bytes) -> bytes:
        """HMAC-SHA256, under a key that HKDF makes of the first."""
        import hmac

        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDF

        key = HKDF(SHA256(), _KEY_BYTES, None, b"forkpoint digest").derive(self.secrets[0])
        return hmac.digest(key, data, "sha256")

    def encrypt_text(self, text: str, context: bytes) -> str:
        return as_text(self.encrypt(text.encode(), context))

    def decrypt_text(self, text: str, context: bytes, what: str) -> str:
        """Plain text passes, since the database writes some errors itself."""
        if not text.startswith(TEXT_MARK):
            return text
        try:
            data = binascii.a2b_base64(text[1:], strict_mode=True)
        except ValueError:
            data = b""
        return self.decrypt(data if is_encrypted(data) else self.header, context, what).decode()


def is_encrypted(data: bytes) -> bool:
    return data[:2] == MARK


def as_text(encrypted: bytes) -> str:
    return TEXT_MARK + binascii.b2a_base64(encrypted, newline=False).decode()


def missing_key(what: str, needed: Sequence[str], keys: Keys | None) -> EncryptionKeyError:
    if keys is None:
        return EncryptionKeyError(
            f"{what} is encrypted, and no key was given. Pass encryption_key=, or set "
            "FORKPOINT_KEY for the commands."
        )
    return EncryptionKeyError(
        f"{what} is encrypted with a key that was not given: its id is {' and '.join(needed)}, "
        f"and you gave {' and '.join(keys.ids)}. Give the right key. While a key "
        "is being replaced, give both, the new one first."
    )


def _as_saved(data: bytes) -> str:
    """Windows PowerShell writes a command's output to a file in UTF-16."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8", "replace")


def _decoded(text: str) -> bytes:
    if re.fullmatch("[0-9a-fA-F]{64}", text):
        return bytes.fromhex(text)
    if re.fullmatch("[A-Za-z0-9+/_-]{43}=?", text):
        return binascii.a2b_base64(text.replace("-", "+").replace("_", "/").rstrip("=") + "=")
    raise EncryptionKeyError(
        f"An encryption key is {_KEY_BYTES} random bytes: raw, in base64 or in hex. This one "
        f"{f'has {len(text)} characters and is none of those' if text else 'is empty'}. "
        "A password will not do. Make a key with: openssl rand -base64 32"
    )
