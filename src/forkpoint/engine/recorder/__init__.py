"""Turning a run's progress into checkpoints and log entries."""
