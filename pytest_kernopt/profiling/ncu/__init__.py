"""Running Nsight Compute, and reading its reports."""
