"""Implementations side by side over shapes: as a table, as CSV and as a plot."""
