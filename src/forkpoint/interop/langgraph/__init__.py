"""LangGraph's checkpoints as our records. The saver and the importer share it.

It works on images, and never imports LangGraph.
"""
