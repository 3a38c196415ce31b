"""A module for each format. Each gives a `Part`, and leaves the parsing to a library."""
