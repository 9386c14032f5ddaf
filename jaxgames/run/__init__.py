"""Running algorithms: one run, many runs, or from outside; and how the work meets cores and devices."""
