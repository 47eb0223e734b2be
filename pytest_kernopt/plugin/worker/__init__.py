"""The worker process that kernel tests run in, and the controller's link to it."""
