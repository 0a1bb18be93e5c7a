# The table of pacs.yaml on a frozen DINOv2, with the same settings of the heads.
recipe: ../recipes/pacs-dinov2.yaml
variants:
  plain: {diversity_weight: 0}
  diverse: {}
  default pool: {diversity_weight: auto}
grid:
  dataset_options.test_domain: [art_painting, cartoon, photo, sketch]
seeds: [1, 2, 3]
mean_over: dataset_options.test_domain
report:
  - splits.test.heads.mean
  - splits.test.heads.ensemble
  - splits.test.heads.oracle
  - splits.test_shifted.heads.control
  - splits.test_shifted.accuracy
