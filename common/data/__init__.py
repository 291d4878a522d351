"""From cases to cached tensors and training batches."""
