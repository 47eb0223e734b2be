"""The harness, which calls, checks and times one candidate on one shape."""
