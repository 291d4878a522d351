# Train AD-MT on your structures, then score the test cases.
# Set a value here or on the command line (--num_labeled 8). Null leaves it to the recipe.
# Any key of a recipe can be set in the same way.
dataset_dir: null
output_dir: null  # Default: runs/<identity>, and the weights are installed as models/model.pt.
cache_dir: null
bundle_root: null
weights: null  # Weights to start from.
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

default_recipe: fast
recipes:
  fast:
    protocol: fast
    split: patients
    test_cases: [case4, case5]
    validation_cases: [case3]
    unit: mm
    max_iterations: null
    initialization: default
    learning_rate: 0.01
    momentum: 0.9
    weight_decay: 0.05
    max_minutes: 20.0  # The time that this plan is for.
    warmup_share: 0.3
    confine_pseudo_labels: true
    validation_interval: 1000
    labeled_batch_size: 2  # It suits 20 minutes on a processor.
    unlabeled_batch_size: 2  # It suits 20 minutes on a processor.
    foreground_share: 0  # A patch holds much of a scan.
    largest_component: joint  # In every label the structures are one piece together.
    rotation: 15  # In degrees. Volumes lie alike.
    plain_weak_view: true  # A warped patch stays mostly within the plain one.
    # The method.
    teachers: both
    turns: random
    conflicts: ccm
    threshold: 0.8
    unlabeled_loss: both
    unlabeled_weight: 0.3  # On small volumes, pseudo-labels drift less at a low weight.
    ramp_share: 0.35
    ema_decay: 0.998  # On small volumes, quick teachers learn the student's errors and teach them back.
    ema_warmup: 0
    max_turn: 20
    weak_passes: evaluation
    paste_share: 0.25
    # The plan, which is stored in the weights.
    networks: [light]
    width: 16  # It suits 20 minutes on a processor.
    levels: 3  # The deepest keeps at least 4 voxels a side, if the scans have them.
    dropout: 0
    in_channels: 1  # As in the scans.
    orientation: RAS  # Every scan is turned to it.
    normalization: zscore  # The values are not those of a CT, so their scale can vary between scans.
    spacing: [1.0, 1.0, 2.0]  # The median, in mm.
    patch_size: [24, 20, 16]  # 3D, since the slices are thin. The median scan becomes 24x20x16, and this suits 20 minutes on a processor.
    label_values: [0, 1, 2]  # As in the labels. Predictions have the same.
    class_names: [bright, dark]  # As you gave them.

settings: {_target_: semiseg.read_settings, schema: admt_acdc.ADMTSettings}
plan: $@settings.plan

network_def: {_target_: semiseg.build_model, settings: "@settings", custom_networks: []}
network: "@network_def"
optimizer:
  _target_: semiseg.Muon
  params: $@network.parameters()
  lr: $@settings.learning_rate
  momentum: $@settings.momentum
  weight_decay: $@settings.weight_decay
  precision: $@settings.precision
lr_schedule: {_target_: semiseg.PolynomialDecay, power: 0.9}

train:
  preprocessing:  # Done once a scan and cached, for every pool.
    _target_: Compose
    transforms:
      - {_target_: semiseg.LoadScand, plan: "@plan"}
      - {_target_: ToDeviced, keys: image, device: $@settings.device}
      - {_target_: semiseg.ResampleScand, plan: "@plan"}
      - {_target_: semiseg.NormalizeScand, keys: image, normalization: $@plan.normalization, window: $@plan.intensity_window}
  augmentation:  # Unlabelled items have no label, so a stock transform needs allow_missing_keys.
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
