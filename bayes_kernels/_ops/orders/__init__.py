"""`draw_orders`: from a key or slots, and the mask, to each token's slots and rank."""

BACKENDS = ("cpu", "triton")
