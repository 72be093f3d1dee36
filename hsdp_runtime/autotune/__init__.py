"""`"auto"`: measure a step, and spend the memory that is spare on less recompute and less traffic."""
