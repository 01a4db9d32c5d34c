"""The grains that every silo hosts."""
