"""The implementation of `semiseg compare`."""
