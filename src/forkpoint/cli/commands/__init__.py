"""One module for each command. Each imports the engine only once it runs, to keep start-up fast."""
