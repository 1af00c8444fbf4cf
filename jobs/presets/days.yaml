# The last day tests, the one before it validates, and the others train.
splits_by_day: true
