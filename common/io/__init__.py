"""Reading and writing images and labels, with their geometry."""
