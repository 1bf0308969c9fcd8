"""Internal: everything that knows langchain-core. Import these modules only on use."""
