"""Measures each feature at a typical size and at ten times that size.

Usage: ``python -m scalability [CASE...]``.
"""
