"""The commands, by job. Each imports the engine only once it runs, to keep start-up fast."""
