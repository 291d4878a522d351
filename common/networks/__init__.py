"""The network architectures and their ensemble."""
