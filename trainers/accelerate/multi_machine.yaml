# Two machines with four GPUs each; num_processes counts them all. Run this on each, with its own rank:
#   accelerate launch --config_file trainers/accelerate/multi_machine.yaml --machine_rank 0 --main_process_ip FIRST \
#     trainers/run.py RECIPE --output_dir OUT --bf16
# OUT and HF_DIVBIAS_CACHE must lie on a disk that all machines share.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
mixed_precision: "no"
num_machines: 2
num_processes: 8
rdzv_backend: static
same_network: true
use_cpu: false
