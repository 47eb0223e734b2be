"""Reading, building and calling .cu files. Only `library` needs torch."""
