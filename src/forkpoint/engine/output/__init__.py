"""What callers see: stream chunks, snapshots and spans."""
