"""What makes CPU ranks faster: point-to-point sends over gloo, and copies in C++."""
