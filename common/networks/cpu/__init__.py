"""Layer implementations that are optimised for CPUs."""
