"""LlamaFactory imports torchaudio even for text, and PyPI's torchaudio does not load beside a CPU torch."""
