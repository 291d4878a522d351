"""The trainer that methods subclass, and their common components."""
