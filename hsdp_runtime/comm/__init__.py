"""Collectives, streams and the host channel: the only package that knows a backend."""
