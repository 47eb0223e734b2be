"""The worker process that kernel tests run in."""
