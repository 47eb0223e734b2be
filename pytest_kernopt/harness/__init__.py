"""Calling, checking and timing one candidate on one shape."""
