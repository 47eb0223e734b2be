"""The problems that `kernopt capture` writes: the recorded calls, and their values."""
