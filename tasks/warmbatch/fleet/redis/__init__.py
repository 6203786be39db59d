"""Everything that the fleet keeps in Redis. All of it can be rebuilt from the store."""
