"""Finds concepts in embeddings. It is never shown the concept bank or the test set."""
