"""Fast forms with hand-written backward passes. Each model keeps its plain form as `reference`."""
