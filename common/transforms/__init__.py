"""Preprocessing, augmentation and post-processing."""
