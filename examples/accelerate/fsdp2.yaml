# Weights, gradients and optimizer state sharded over the GPUs. Set num_processes to the number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 1
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  # True saves host memory, but leaves a ref_model that you load yourself empty on all processes but the first.
  fsdp_cpu_ram_efficient_loading: false
