"""`kernopt report`: a run as one HTML file. It needs the `report` extra."""
