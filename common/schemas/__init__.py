"""The typed models of everything that is stored: plans, provenance and results."""
