"""Settings, records and errors. Standard library only."""
