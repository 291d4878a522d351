{# Components common to the three configs. #}
{% macro preprocessing() %}
_target_: Compose
transforms:
  - {_target_: semiseg.LoadScand, plan: "@plan"}
  - {_target_: ToDeviced, keys: image, device: $@settings.device}
  - {_target_: semiseg.ResampleScand, plan: "@plan"}
  - {_target_: semiseg.NormalizeScand, keys: image, normalization: $@plan.normalization, window: $@plan.intensity_window}
{%- endmacro %}

{% macro postprocessing(arguments="") %}
_target_: Compose
transforms:
  - {_target_: semiseg.ToLabelValuesd, keys: pred, label_values: $@plan.label_values{{ arguments }}}
  - {_target_: semiseg.KeepLargestd, keys: pred, enabled: $@settings.largest_component}
{%- endmacro %}

{% macro model(schema) %}
settings: {_target_: semiseg.read_settings, schema: {{ schema }}}
plan: $@settings.plan

network_def: {_target_: semiseg.build_model, settings: "@settings", custom_networks: []}
network: "@network_def"
{%- endmacro %}

{% macro prediction_settings(networks) %}
{% if networks | length > 1 %}
subnet: null  # One of the weights' networks, to use it alone.
{% endif %}
protocol: null  # For these two, the default comes from the run that trained the weights.
largest_component: null
device: null
precision: null
{%- endmacro %}

{% macro evaluator(arguments="", last_step="") %}
preprocessing:
  {{ preprocessing() | indent(2) }}
inferer: {_target_: semiseg.WindowInferer, settings: "@settings"}
postprocessing:
  {{ postprocessing(arguments) | indent(2) }}
{% if last_step %}
    - {{ last_step }}
{% endif %}

handlers: []
evaluator:
  _target_: semiseg.MaskEvaluator
  settings: "@settings"
  network: "@network"
  inferer: "@inferer"
  postprocessing: "@postprocessing"
  val_handlers: "@handlers"
{%- endmacro %}
