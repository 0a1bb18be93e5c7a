# Diverse heads on the four-block collages of Teney et al. (CVPR 2022).
dataset: collages
method: diverse
model_name_or_path: none
num_heads: 32
head_hidden_sizes: [16, 16]
diversity_weight: 0.6
diversity_score: margin
diversity_similarity: overlap
sampling: shuffled
learning_rate: 3.0e-3
lr_scheduler_type: linear
per_device_train_batch_size: 64
per_device_eval_batch_size: 256
max_steps: 3000
