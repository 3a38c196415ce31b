"""What all ops share: the choice of a backend, registration, building and random numbers."""
