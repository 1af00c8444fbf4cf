"""From Parquet files to batches of tensors."""
