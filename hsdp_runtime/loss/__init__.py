"""Losses over a vocabulary that never hold all the logits."""
