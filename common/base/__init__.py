"""Errors, validation, hashing, file output and resource limits."""
