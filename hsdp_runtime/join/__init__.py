"""`model.join()`, inside which ranks may take different paths through a model."""
