"""What is measured beside a case's own time: its baselines, and its work."""
