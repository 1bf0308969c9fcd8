"""`backtest` and `why`: runs on a copy in memory, which leave the source as it is."""
