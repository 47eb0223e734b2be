"""The diagnosis, which finds from a launch's metrics what limits it."""
