"""Benchmark runs: recipes, the loop over a learner, metrics and reports."""
