"""From Parquet to a registered model."""
