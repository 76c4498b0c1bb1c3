"""All that surrounds the loop in curate.py."""
