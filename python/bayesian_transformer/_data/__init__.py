"""Users' texts and labels."""
