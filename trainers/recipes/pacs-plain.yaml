# PACS with one style left out: a short plain fine-tuning of ResNet-18, then heads on its frozen features.
# Leave out another style with --dataset_options test_domain=cartoon (or photo, or sketch).
dataset: pacs
dataset_options: {test_domain: art_painting}
method: diverse
model_name_or_path: timm/resnet18.tv_in1k
bf16: true  # Set it to false where the hardware has no bfloat16.
lr_scheduler_type: linear
warmup_steps: 0.1

backbone_training: first
backbone_head_first: false
backbone_learning_rate: 1.0e-4
backbone_head_learning_rate: 1.0e-3
backbone_batch_size: 16
backbone_max_steps: 1000
backbone_checkpoints: 3  # The best on the training styles' validation rows is kept.
backbone_sampling: shuffled
backbone_seed: 0  # All seeds of the heads share one backbone.
augment: true
freeze_batch_norm: true

num_heads: 64
diversity_weight: 1.0
learning_rate: 1.0e-3
per_device_train_batch_size: 64
max_steps: 1000
