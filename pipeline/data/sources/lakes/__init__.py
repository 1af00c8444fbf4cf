"""Delta Lake and Iceberg tables, whose own libraries say which files and rows are live."""
