# DeepSpeed ZeRO stage 3. Set num_processes to the number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
mixed_precision: bf16
num_machines: 1
num_processes: 2
deepspeed_config:
  zero_stage: 3
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  zero3_init_flag: true
  zero3_save_16bit_model: true
