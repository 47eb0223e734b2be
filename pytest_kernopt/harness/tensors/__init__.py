"""Copying, comparing and guarding tensors."""
