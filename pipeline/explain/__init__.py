"""What `crossfuse explain` finds out about a model."""
