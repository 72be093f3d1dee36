"""Collectives and streams: the only package that knows a backend."""
