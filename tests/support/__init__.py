"""What the tests share: small graphs, drivers and throw-away servers."""
