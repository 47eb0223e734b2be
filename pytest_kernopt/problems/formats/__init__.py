"""The built-in formats, one to a file."""
