"""The networks, in plain torch: the same modules train and serve."""
