"""A reader for each format. A reader finds arrays and metadata, and interprets no values."""
