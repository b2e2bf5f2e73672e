"""What a user writes an executor with."""
