"""The implementation of `semiseg pack`."""
