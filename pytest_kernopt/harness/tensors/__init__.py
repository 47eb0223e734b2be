"""The functions and classes that copy, compare and guard tensors."""
