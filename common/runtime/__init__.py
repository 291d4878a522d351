"""Devices, distributed execution, memory and serialization."""
