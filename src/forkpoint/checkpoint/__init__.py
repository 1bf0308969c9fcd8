"""The savers: where threads are kept."""
