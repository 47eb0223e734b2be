"""Nsight Compute: running it and reading its reports."""
