"""The papers' three datasets: layouts, splits, crops and reported scores."""
