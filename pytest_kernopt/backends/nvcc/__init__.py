"""Reading, building and calling .cu files."""
