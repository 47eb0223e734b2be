"""`kernopt optimize`: the loop, unattended, with a tuner or an agent to write each version."""
