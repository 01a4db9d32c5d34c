"""Servers, hosts, agents and utilities that the tests, the checker and the benchmarks share."""
