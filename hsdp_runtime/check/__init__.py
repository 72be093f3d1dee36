"""`python -m hsdp_runtime check`: verifies the library on the user's own ranks and devices."""
