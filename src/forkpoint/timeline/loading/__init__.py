"""Finding the user's graph from what they type: a name, a factory or a langgraph.json."""
