# Train on several GPUs, or on several machines. Each rank draws a separate batch.
#   TORCH_ELASTIC_SHUTDOWN_TIMEOUT=300 torchrun --standalone --nproc_per_node gpu -m monai.bundle run \
#     --config_file "['configs/train.yaml','configs/multi_gpu_train.yaml']" --dataset_dir DATA
device: null  # Each rank selects its device.
initialize:
  - $import semiseg
  - $semiseg.join_ranks()
  - $torch.manual_seed(@settings.seed)
finalize:
  - $semiseg.leave_ranks()
