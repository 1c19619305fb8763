"""The cached annotation table: building it, splits, checks and query sets."""
