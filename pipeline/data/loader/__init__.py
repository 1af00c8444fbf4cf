"""Which rows train, in which order, and as which batches."""
