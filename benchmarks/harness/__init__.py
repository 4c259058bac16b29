"""Checks, weighs, times and reports the cases that a benchmark script describes."""
