"""Gives a sharded model its first weights, from its own initialisers or from pretrained files."""
