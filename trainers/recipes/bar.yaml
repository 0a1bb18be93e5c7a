# Diverse MLP heads on a frozen ResNet-50, for Biased Action Recognition.
dataset: bar
method: diverse
model_name_or_path: timm/resnet50.a1_in1k
backbone_training: frozen
num_heads: 16
head_hidden_sizes: [32]
diversity_weight: 1.0
diversity_score: margin
diversity_similarity: overlap
sampling: shuffled
learning_rate: 1.0e-3
lr_scheduler_type: linear
per_device_train_batch_size: 64
max_steps: 1000
