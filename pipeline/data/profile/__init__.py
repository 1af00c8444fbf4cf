"""What `init` guesses about each column."""
