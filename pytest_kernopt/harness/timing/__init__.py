"""The timers, and the loops that take samples with them."""
