"""A session as GitHub Actions shows it: a job summary and annotations."""
