"""Other forms of a stored model."""
