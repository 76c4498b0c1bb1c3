"""Scores of generated images, for validation and evaluation alike."""
