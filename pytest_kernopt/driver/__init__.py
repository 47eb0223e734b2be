"""`kernopt optimize` and `replay`: a session for each version, which a tuner or agent may write."""
