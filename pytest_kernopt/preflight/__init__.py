"""Whether the machine and the files can do what a run will ask of them."""
