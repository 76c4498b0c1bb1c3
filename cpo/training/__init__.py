"""All that surrounds the loop in train.py."""
