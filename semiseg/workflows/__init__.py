"""The jobs that a bundle's configs run."""
