"""Where bytes live: layout, parameters, gradients, the buffer pool and copies."""
