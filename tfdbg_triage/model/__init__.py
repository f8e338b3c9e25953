"""What every part shares: steps, what ops mean, and the diagnosis. It reads no file."""
