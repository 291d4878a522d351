"""The paths of a bundle's files, relative to its root."""

TRAIN_CONFIG = "configs/train.yaml"
EVALUATE_CONFIG = "configs/evaluate.yaml"
INFERENCE_CONFIG = "configs/inference.yaml"
LOGGING_CONFIG = "configs/logging.conf"
METADATA = "configs/metadata.json"
INSTALLED_WEIGHTS = "models/model.pt"
