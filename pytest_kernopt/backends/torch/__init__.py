"""Every patch of torch, and its flags, memory and profiler."""
