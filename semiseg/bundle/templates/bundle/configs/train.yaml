{% import "macros.yaml" as macros %}
{% import "augmentation.yaml" as steps %}
{% macro entries(values) %}
{% for key, value in values.items() %}
    {{ key }}: {{ value | yaml }}{{ "  # " ~ reasons[key][0] | upper ~ reasons[key][1:] ~ "." if key in reasons }}
{% endfor %}
{% endmacro %}
# Train {{ name }} on {{ anatomy }}, then score the test cases.
# Set a value here or on the command line (--num_labeled 8). Null leaves it to the recipe.
# Any key of a recipe can be set in the same way.
dataset_dir: null{{ "  # Without it, a demo runs on generated phantoms." if demo }}
output_dir: null  # Default: runs/<identity>, and the weights are installed as models/model.pt.
cache_dir: null
bundle_root: null
weights: null  # Weights to fine-tune.
recipe: null
num_labeled: null
fold: null
use_unlabeled: null
max_iterations: null
max_minutes: null
protocol: null
seed: null
device: null
precision: null
{% if recipe == "fast" %}
warp_strength: {{ warp_strength }}  # Scales the random zoom, stretch and elastic deformation of patches.
{% endif %}

default_recipe: {{ recipe }}
recipes:
  {{ recipe }}:
{{ entries(data) }}{{ entries(training) }}    # The method.
{{ entries(method) }}    # The plan, which is stored in the weights.
{{ entries(plan) }}{% if demo %}
  fast:  # Overrides of the default recipe.
{{ entries(fast) }}  demo:  # Likewise.
{{ entries(demo) }}{% endif %}

{{ macros.model(schema) }}
{% macro optimizer(target, extra_argument) %}
_target_: {{ target }}
params: $@network.parameters()
lr: $@settings.learning_rate
momentum: $@settings.momentum
weight_decay: $@settings.weight_decay
{{ extra_argument }}
{%- endmacro %}
{% set muon = optimizer("semiseg.Muon", "precision: $@settings.precision") %}
{% set decay = {"_target_": "semiseg.PolynomialDecay", "power": 0.9} %}
optimizer:
{% if recipe == "fast" %}
  {{ muon | indent(2) }}
{% if "resnet18" in plan.networks %}
  pretrained: $@network.list_pretrained_parameters()
{% endif %}
lr_schedule: {{ decay | yaml }}
{% else %}
  _target_: semiseg.by_recipe
  recipe: $@settings.recipe
  paper:
    {{ optimizer("torch.optim.SGD", "fused: true") | indent(4) }}
  fast:
    {{ muon | indent(4) }}
{% if lr_schedule == decay %}
lr_schedule: {{ decay | yaml }}
{% else %}
lr_schedule:
  _target_: semiseg.by_recipe
  recipe: $@settings.recipe
  paper: {{ lr_schedule | yaml }}
  fast: {{ decay | yaml }}
{% endif %}
{% endif %}

train:
  preprocessing:  # Runs once per scan and is cached, for every subset.
    {{ macros.preprocessing() | indent(4) }}
  augmentation:  # Unlabelled items have no label, so a MONAI transform needs allow_missing_keys.
    _target_: Compose
    transforms:
{% if recipe == "fast" %}
      {{ steps.fast(has_strength=true) | indent(6) }}
{% else %}
      - _target_: semiseg.by_recipe
        recipe: $@settings.recipe
        paper:
          _target_: Compose
          transforms:
{% for step in augmentation %}
            {{ steps[step]() | indent(12) }}
{% endfor %}
        fast:
          _target_: Compose
          transforms:
            {{ steps.fast() | indent(12) }}
{% endif %}
  dataset: {_target_: semiseg.CachedDataset, settings: "@settings", transform: "@train#preprocessing", data: null}
  inferer: {_target_: SimpleInferer}
  handlers:
    # Unless one is named here, MONAI Label adds a loader that would undo a resume.
    - {_target_: CheckpointLoader, _disabled_: true}
    - {_target_: semiseg.ProgressBar}
    - {_target_: semiseg.TensorBoardLog}
  trainer:
    _target_: {{ trainer }}
    settings: "@settings"
    network: "@network"
    optimizer: "@optimizer"
    lr_schedule: "@lr_schedule"
    inferer: "@train#inferer"
    train_handlers: "@train#handlers"
    max_epochs: null  # For MONAI Label. An epoch is 10 iterations.

validate:
  dataset: {_target_: Dataset, data: null}
  inferer: {_target_: semiseg.WindowInferer, settings: "@settings"}
  postprocessing:
    {{ macros.postprocessing() | indent(4) }}
  handlers: []
  evaluator:
    _target_: semiseg.MaskEvaluator
    settings: "@settings"
    network: "@network"
    inferer: "@validate#inferer"
    postprocessing: "@validate#postprocessing"
    val_handlers: "@validate#handlers"

training:
  _target_: semiseg.Training
  settings: "@settings"
  trainer: "@train#trainer"
  evaluator: "@validate#evaluator"
  dataset: "@train#dataset"
  validation_data: "@validate#dataset#data"
  augmentation: "@train#augmentation"

initialize:
  - $torch.manual_seed(@settings.seed)
run:
  - $@training.run()
