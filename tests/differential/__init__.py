"""Runs the same programs on forkpoint and on LangGraph, and compares what a user can see."""
