# Shard the cases across several GPUs or machines. This goes after evaluate.yaml, or after inference.yaml.
#   torchrun --standalone --nproc_per_node gpu -m monai.bundle run \
#     --config_file "['configs/evaluate.yaml','configs/multi_gpu_evaluate.yaml']" --dataset_dir DATA
device: null  # Each rank selects its device.
initialize:
  - $import semiseg
  - $semiseg.join_ranks()
finalize:
  - $semiseg.leave_ranks()
