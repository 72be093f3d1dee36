"""Lets other libraries' training loops drive a sharded model."""
