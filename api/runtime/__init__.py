"""What a compiled function does when it is called."""
