# Several CPU processes on one machine, joined by gloo. The run needs --use_cpu:
#   accelerate launch --config_file trainers/accelerate/multi_cpu.yaml trainers/run.py RECIPE --output_dir OUT --use_cpu
# The type is MULTI_GPU because that starts the processes itself. Without mpirun, MULTI_CPU starts only one.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
main_process_ip: 127.0.0.1
mixed_precision: "no"
num_machines: 1
num_processes: 2
use_cpu: false
