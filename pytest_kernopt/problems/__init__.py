"""Candidates, references and shapes, as they lie on disk."""
