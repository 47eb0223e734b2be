"""What to try for a finding: the knowledge base, and searching it and the web."""
