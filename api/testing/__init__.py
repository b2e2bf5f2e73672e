"""Checks and strategies for test suites that use tracefuse."""
