"""`semiseg score`."""
