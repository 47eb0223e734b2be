"""What is kept of a session, and how it is judged and shown."""
