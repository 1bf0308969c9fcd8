"""The stores that ship with forkpoint: memory, and one SQL store in two dialects."""
