"""What a user starts: a file for each command."""
