"""Teach forkpoint to store your own types, and recognise objects that it could not rebuild."""

from forkpoint.codec import Placeholder, register_type

__all__ = ["Placeholder", "register_type"]
