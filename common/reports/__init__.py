"""HTML reports. Each is one file that runs no script and fetches nothing."""
