"""Finding a candidate's problem on disk, and loading the two in their format."""
