"""The forms in which candidates and references are written, each turned into a `Subject`."""
