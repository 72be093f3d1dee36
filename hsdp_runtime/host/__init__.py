"""How the ranks agree on the host, without waiting for a device, and what is reported when they do not."""
