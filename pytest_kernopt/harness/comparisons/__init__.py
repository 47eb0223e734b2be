"""The comparisons that ship for `compare=`, and the way that any such function is called."""
