"""The built-in checks, one to a file."""
