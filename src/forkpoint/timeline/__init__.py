"""The time-travel debugger as a library."""
