"""Whether a candidate's output is right."""
