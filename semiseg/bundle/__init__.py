"""Bundle templates, their rendering and the shipped weights."""
