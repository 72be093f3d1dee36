"""The hops of a route: each is one kind of collective among some ranks, planned once for its tensors."""
