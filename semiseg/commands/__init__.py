"""The implementations of the CLI commands."""
