"""The knowledge base of what to try for a finding, and the search of it and of the web."""
