"""The timers, the memory that calls are timed on, and the loops that take samples."""
