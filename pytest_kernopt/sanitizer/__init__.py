"""Running a case again under compute-sanitizer."""
