"""All that touches `nn.Module`: wrapping calls, showing weights and casting inputs."""
