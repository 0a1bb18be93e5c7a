# PACS at full length, with a backbone of its own for each seed, and IRM and GroupDRO end to end. It is meant for a GPU.
recipe: ../../recipes/pacs-full.yaml
settings: {control: false}
variants:
  plain: {diversity_weight: 0}
  diverse: {}
  erm: &joint
    method: erm
    backbone_training: joint
    learning_rate: 5.0e-5
    per_device_train_batch_size: 96
    max_steps: 5000
  irm: {<<: *joint, method: irm, penalty_warmup_steps: 500, reset_optimizer_at_switch: true}
  group_dro: {<<: *joint, method: group_dro}
grid:
  dataset_options.test_domain: [art_painting, cartoon, photo, sketch]
seeds: [1, 2, 3]
mean_over: dataset_options.test_domain
report: [splits.test.heads.mean, splits.test.heads.ensemble, splits.test.heads.oracle, splits.test.accuracy]
