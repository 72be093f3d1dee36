"""What depends on the internals of transformers and PEFT. Neither is imported until a model uses it."""
