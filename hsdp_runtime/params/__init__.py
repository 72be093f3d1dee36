"""Where bytes live: a parameter, its shard and its gradient, and the group that they travel in."""
