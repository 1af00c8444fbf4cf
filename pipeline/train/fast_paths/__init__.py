"""Which optional ways to speed up a step a run takes, and the check that decides."""
