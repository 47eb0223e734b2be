"""NVIDIA's tools: whether they work here, running them, and what their output means."""
