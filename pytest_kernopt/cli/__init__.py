"""The `kernopt` command."""
