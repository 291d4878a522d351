"""From a network and a scan to a mask."""
