"""What `crossfuse bench` measures, and how."""
