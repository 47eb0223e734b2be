"""The calls that a check makes of a candidate, and the verdict on each."""
