"""Gives every test folder the fixtures of mpi-harness/harness/fixtures.py."""

pytest_plugins = ["harness.fixtures"]
