"""What `crossfuse explain` finds out about a model, and its page."""
