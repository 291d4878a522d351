"""The internal packages that all methods use: data, networks, training, inference and metrics."""
