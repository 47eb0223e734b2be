"""Finding what limits a launch, from its metrics."""
