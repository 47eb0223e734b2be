"""Settings, records, errors, statistics, files and source reading. It imports no other part."""
