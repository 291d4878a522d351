"""The MONAI Label integration: semiseg's app, and support for the stock monaibundle app."""
