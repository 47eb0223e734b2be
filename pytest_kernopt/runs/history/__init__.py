"""Runs, iterations and the strategy memory."""
