# The bundle's first training replaces this file. Until then there are no weights, and running it raises an error that says so.
settings: {_target_: semiseg.read_settings, schema: semiseg.EvaluationSettings}
run:
  - $@settings
