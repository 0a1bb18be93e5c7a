# Overlap bias on MultiNLI, sized for a CPU. The penalty has its defaults.
dataset: overlap-mnli
method: irm
model_name_or_path: google/bert_uncased_L-2_H-128_A-2
max_length: 64
max_scored_train_rows: 2000
sampling: environments
per_device_train_batch_size: 128
per_device_eval_batch_size: 128
learning_rate: 3.0e-4
lr_scheduler_type: constant
adam_epsilon: 1.0e-6
weight_decay: 0.01
max_grad_norm: 0
max_steps: 400
logging_steps: 50
