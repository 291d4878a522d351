# Train AD-MT on the pancreas, then score the test cases.
# Set a value here or on the command line (--num_labeled 8). Null leaves it to the recipe.
# Any key of a recipe can be set in the same way.
dataset_dir: null  # Without it, a demo runs on generated phantoms.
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

default_recipe: paper
recipes:
  paper:
    num_labeled: 12
    split: standard
    unit: voxel
    protocol: paper
    largest_component: true
    max_iterations: 15000
    initialization: default
    learning_rate: 0.01
    momentum: 0.9
    weight_decay: 0.0001
    labeled_batch_size: 2
    unlabeled_batch_size: 2
    # The method.
    teachers: both
    turns: random
    conflicts: ccm
    threshold: 0.8
    unlabeled_loss: ce
    unlabeled_weight: 2.0
    ramp_share: 0.4
    ema_decay: 0.99
    ema_warmup: 40
    max_turn: 14
    # The plan, which is stored in the weights.
    networks: [vnet]
    width: 16
    levels: 5
    dropout: 0.5
    normalization: zscore_once
    patch_size: [96, 96, 96]
    window_stride: [16, 16, 16]
    in_channels: 1
    label_values: [0, 1]
    intensity_window: [-125, 275]
  fast:  # Overrides of the default recipe.
    protocol: fast
    max_iterations: null
    max_minutes: 20
    warmup_share: 0.3
    confine_pseudo_labels: true
    initialization: default
    learning_rate: 0.01
    weight_decay: 0.05
    validation_interval: 1000
    dropout: 0
    networks: [light]
    max_turn: 20
    weak_passes: evaluation
    paste_share: 0.25
    threshold: 0.8
    unlabeled_loss: both
    unlabeled_weight: 1.0
    ramp_share: 0.35
    ema_decay: 0.98
    ema_warmup: 0
    coarsening: 1.885
    patch_size: [48, 56, 48]
    window_stride: null
    levels: 4
    foreground_share: 0.5
    largest_component: true
    rotation: 15
    plain_weak_view: true
    appearance_change: 0.3
  demo:  # Likewise.
    num_labeled: 8
    max_iterations: 300
    validation_interval: 100
    checkpoint_seconds: 5
    protocol: fast
    learning_rate: 0.05
    width: 8
    levels: 3
    dropout: 0.1
    max_turn: 4
    patch_size: [24, 24, 24]
    window_stride: null
    split: standard
    intensity_window: null

settings: {_target_: semiseg.read_settings, schema: admt_acdc.ADMTSettings}
plan: $@settings.plan

network_def: {_target_: semiseg.build_model, settings: "@settings", custom_networks: []}
network: "@network_def"
optimizer:
  _target_: semiseg.by_recipe
  recipe: $@settings.recipe
  paper:
    _target_: torch.optim.SGD
    params: $@network.parameters()
    lr: $@settings.learning_rate
    momentum: $@settings.momentum
    weight_decay: $@settings.weight_decay
    fused: true
  fast:
    _target_: semiseg.Muon
    params: $@network.parameters()
    lr: $@settings.learning_rate
    momentum: $@settings.momentum
    weight_decay: $@settings.weight_decay
    precision: $@settings.precision
lr_schedule: {_target_: semiseg.PolynomialDecay, power: 0.9}

train:
  preprocessing:  # Runs once per scan and is cached, for every subset.
    _target_: Compose
    transforms:
      - {_target_: semiseg.LoadScand, plan: "@plan"}
      - {_target_: ToDeviced, keys: image, device: $@settings.device}
      - {_target_: semiseg.ResampleScand, plan: "@plan"}
      - {_target_: semiseg.NormalizeScand, keys: image, normalization: $@plan.normalization, window: $@plan.intensity_window}
  augmentation:  # Unlabelled items have no label, so a MONAI transform needs allow_missing_keys.
    _target_: Compose
    transforms:
      - _target_: semiseg.by_recipe
        recipe: $@settings.recipe
        paper:
          _target_: Compose
          transforms:
            - {_target_: semiseg.RandPatchd, keys: [image, label], patch_size: $@plan.patch_size}
        fast:
          _target_: Compose
          transforms:
            - _target_: semiseg.RandWarpedPatchd
              keys: [image, label]
              patch_size: $@plan.patch_size
              rotation: $@settings.rotation
              mirror: $@settings.mirror
              plain_weak: $@settings.plain_weak_view
            - {_target_: semiseg.RandAppearanced, keys: image, strength: $@settings.appearance_change}
  dataset: {_target_: semiseg.CachedDataset, settings: "@settings", transform: "@train#preprocessing", data: null}
  inferer: {_target_: SimpleInferer}
  handlers:
    # Unless one is named here, MONAI Label adds a loader that would undo a resume.
    - {_target_: CheckpointLoader, _disabled_: true}
    - {_target_: semiseg.ProgressBar}
    - {_target_: semiseg.TensorBoardLog}
  trainer:
    _target_: admt_acdc.ADMTTrainer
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
    _target_: Compose
    transforms:
      - {_target_: semiseg.ToLabelValuesd, keys: pred, label_values: $@plan.label_values}
      - {_target_: semiseg.KeepLargestd, keys: pred, enabled: $@settings.largest_component}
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
