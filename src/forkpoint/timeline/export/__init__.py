"""A thread as one file, with or without some of its values."""
