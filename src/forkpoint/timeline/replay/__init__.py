"""Named branches, and running the application on them."""
