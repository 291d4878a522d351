"""From a bundle's config to typed settings."""
