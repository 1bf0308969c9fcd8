"""Effects, and the sync and async drivers that perform them."""
