# PACS with no label from the left-out style. The control does not use its unlabelled rows either.
recipe: ../recipes/pacs.yaml
grid:
  dataset_options.test_domain: [art_painting, cartoon, photo, sketch]
seeds: [1, 2, 3]
mean_over: dataset_options.test_domain
report:
  - splits.test_shifted.heads.control
  - splits.test_shifted.heads.ensemble
  - splits.test_shifted.accuracy
