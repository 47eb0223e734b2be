"""The search for the best values of a kernel's constants, which sweeps and the tuner share."""
