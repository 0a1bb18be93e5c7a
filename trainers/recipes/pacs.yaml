# PACS with one style left out, and no label from it: a short fine-tuning of ResNet-18, then the default pool.
# Leave out another style with --dataset_options test_domain=cartoon (or photo, or sketch).
dataset: pacs
dataset_options: {test_domain: art_painting, selection_per_class: 0, target_share: 0.3}
model_name_or_path: timm/resnet18.tv_in1k
warmup_steps: 0.1
audit: false

backbone_training: first
backbone_learning_rate: 1.0e-4
backbone_batch_size: 16
backbone_max_steps: 300
backbone_seed: 0  # All seeds of the heads share one backbone.
augment: true
freeze_batch_norm: true
