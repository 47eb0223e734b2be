"""The parts that checks are made of: comparing, guarding and watching."""
