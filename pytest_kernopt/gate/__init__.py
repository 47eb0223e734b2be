"""The regression gate: baselines from a file or a commit, and the verdict on each case."""
