"""Discovery of the scans, labels and patients in a user's dataset directory."""
