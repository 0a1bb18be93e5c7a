# The toy experiment of Dranker, He and Belinkov (NeurIPS 2021), at the study's own scale.
dataset: toy
method: irm
model_name_or_path: toy
sampling: environments
per_device_train_batch_size: 1000
per_device_eval_batch_size: 1000
learning_rate: 5.0e-3
lr_scheduler_type: constant
adam_epsilon: 1.0e-6
weight_decay: 0.01
decay_all_parameters: true
max_grad_norm: 0
max_steps: 600
logging_steps: 50
penalty_weight: 1000
penalty_warmup_steps: 100
