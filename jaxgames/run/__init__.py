"""One run: the step, `solve`, `Learner`, budgets and metrics."""
