"""The regression gate's baselines, from a file or a commit, and its verdict on each case."""
