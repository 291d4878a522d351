"""Ignite handlers that run between training steps."""
