"""Reading, building and calling .cu files. Only `library` and `hooks` need torch."""
