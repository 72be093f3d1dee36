"""`hsdp run` puts this folder on `PYTHONPATH`. Every Python process runs its files, so they import little."""
