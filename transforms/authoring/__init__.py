"""What a user writes a transform with."""
