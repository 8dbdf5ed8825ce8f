"""Scores a finished model against held-out truth."""
