"""Overlap and surface distance metrics, and their aggregation."""
