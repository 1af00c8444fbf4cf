"""Many runs on one split: what `compare` and `tune` share."""
