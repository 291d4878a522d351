"""The method registry, and a subpackage for each method that has no top-level package."""
