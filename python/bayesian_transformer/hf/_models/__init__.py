"""The classifier that trains from scratch."""
