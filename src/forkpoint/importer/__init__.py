"""Reads the tables of LangGraph's savers, and writes their threads as forkpoint's.

No LangGraph package is imported: its bytes are decoded here, straight into images.
"""
