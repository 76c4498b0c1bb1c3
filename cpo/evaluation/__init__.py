"""All that surrounds the loop in evaluate.py."""
