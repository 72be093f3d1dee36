"""Collectives, streams and buffers: the only package that knows a backend."""
