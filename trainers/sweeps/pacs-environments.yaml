# IRM and GroupDRO with the styles as environments: one linear head on the backbones of pacs.yaml. Nothing is tuned.
recipe: ../recipes/pacs-plain.yaml
grid:
  method: [erm, irm, group_dro]
  dataset_options.test_domain: [art_painting, cartoon, photo, sketch]
settings: {control: false, penalty_layers: all, per_device_train_batch_size: 192}
seeds: [1, 2, 3]
mean_over: dataset_options.test_domain
report: [splits.test.accuracy]
