"""What the store keeps for each team of the HTTP API."""
