# PACS at the usual length of domain-generalisation studies: 5,000 updates of 32 images from each training style.
# It is meant for a GPU. For IRM or GroupDRO end to end, see ../sweeps/study/pacs-full.yaml.
dataset: pacs
dataset_options: {test_domain: art_painting}
method: diverse
model_name_or_path: timm/resnet18.tv_in1k
lr_scheduler_type: constant

backbone_training: first
backbone_head_first: false
backbone_learning_rate: 5.0e-5
backbone_batch_size: 96
backbone_max_steps: 5000
backbone_checkpoints: 16  # The best on the training styles' validation rows is kept.
backbone_sampling: environments
augment: true
freeze_batch_norm: true

num_heads: 64
diversity_weight: 1.0
learning_rate: 1.0e-3
per_device_train_batch_size: 64
max_steps: 1000
