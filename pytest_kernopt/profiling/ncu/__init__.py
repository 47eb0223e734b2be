"""The code that runs Nsight Compute and reads its reports."""
