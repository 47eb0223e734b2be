"""From a launch's metrics to what limits it, the evidence, and what to try."""
