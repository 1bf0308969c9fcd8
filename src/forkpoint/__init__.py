"""Durable state graphs with time travel."""
