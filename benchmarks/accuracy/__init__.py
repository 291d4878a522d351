"""The fast recipe's Dice: the runs behind docs/results/accuracy.md, and that page."""
