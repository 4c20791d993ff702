"""What a study stores, how far it has got, and its verdict in sentences."""
