"""Text files to Parquet."""
