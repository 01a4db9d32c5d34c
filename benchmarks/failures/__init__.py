"""Measures what callers see during failures: ``scripts/failures [CASE...]``."""
