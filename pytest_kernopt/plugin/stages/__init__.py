"""The steps of a session that the controller leads, one to a file."""
