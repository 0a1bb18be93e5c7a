# The demo's data under the method as published. `--dataset digits` by itself takes the defaults.
dataset: digits
method: diverse
model_name_or_path: none
num_heads: 32
head_hidden_sizes: [16]
diversity_weight: 10
learning_rate: 3.0e-3
per_device_train_batch_size: 64
max_steps: 500
