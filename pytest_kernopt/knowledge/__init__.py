"""The knowledge base in ../reference, and searching it and the web."""
