"""NVIDIA's driver and its management library."""
