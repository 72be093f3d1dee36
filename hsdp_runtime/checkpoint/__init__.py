"""Saving, loading and exporting a sharded model."""
