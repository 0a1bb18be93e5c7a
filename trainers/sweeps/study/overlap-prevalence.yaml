# The study's analysis of prevalence, on overlap bias.
recipe: ../../recipes/overlap-mnli.yaml
settings:
  control: false
  dataset_options: {size: 87752}
grid:
  method: [erm, irm]
  dataset_options.prevalence: [0.7, 0.8, 0.9, 1.0]
seeds: [1, 2, 3, 4, 5]
report: [splits.test_misaligned.macro_f1]
