"""Every patch of Triton, and every use of its private API."""
