"""The commands that check and time this machine: bench and doctor."""
