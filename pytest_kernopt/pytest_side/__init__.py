"""Everything that pytest's user sees: options, fixtures, collection and output."""
