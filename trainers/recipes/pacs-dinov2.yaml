# PACS on a frozen DINOv2, with no fine-tuning. Each image meets the backbone once, whichever style is left out.
dataset: pacs
dataset_options: {test_domain: art_painting}
method: diverse
model_name_or_path: facebook/dinov2-small
backbone_training: frozen
lr_scheduler_type: linear
warmup_steps: 0.1
num_heads: 64
diversity_weight: 1.0
learning_rate: 1.0e-3
per_device_train_batch_size: 64
max_steps: 1000
