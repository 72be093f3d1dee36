"""When things happen: hooks, prefetch, the end of backward and join."""
