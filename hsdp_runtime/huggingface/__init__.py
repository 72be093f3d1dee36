"""What loading and export must know of transformers and PEFT. Neither is imported until a model uses it."""
