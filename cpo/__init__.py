"""What the stages share and the paper takes for granted."""
