"""The loop of `kernopt optimize`: a tuner or an agent writes each version, and pytest runs it."""
