"""Local folders and buckets, atomic and checksummed files, credentials and locks."""
