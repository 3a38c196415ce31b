"""What a head predicts: one class, several labels, a number, or several of these."""
