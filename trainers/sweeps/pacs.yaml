# The paper's table of PACS. All cells of one style share a fine-tuned backbone. The weight comes from tuning/pacs.yaml.
recipe: ../recipes/pacs-plain.yaml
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
