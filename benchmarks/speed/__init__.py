"""Everything that a user calls, timed on generated inputs, beside its peers."""
