"""Everything that knows langchain-core."""
