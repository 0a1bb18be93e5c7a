# All GPUs of one machine. Set num_processes to their number, here or with --num_processes.
#   accelerate launch --config_file trainers/accelerate/multi_gpu.yaml trainers/run.py RECIPE --output_dir OUT --bf16
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
mixed_precision: "no"
num_machines: 1
num_processes: 2
use_cpu: false
