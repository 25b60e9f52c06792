"""Checks logits against a reference."""
