"""The server that starts workers ahead of their sessions. Each worker is used once."""
