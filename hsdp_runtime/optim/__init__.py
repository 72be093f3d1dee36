"""Main parameters, state swap, clipping and layout findings."""
