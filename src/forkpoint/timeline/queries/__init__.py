"""Log, show, diff, blame and bisect, which need only the database."""
