# The study's analysis of size, on hypothesis bias.
recipe: ../../recipes/hypothesis-snli.yaml
settings:
  control: false
  dataset_options: {prevalence: 0.82}
grid:
  method: [erm, irm]
  dataset_options.size: [25000, 50000, 100000, 150000, 200000, 250000]
seeds: [1, 2, 3, 4, 5]
report: [splits.test_misaligned.accuracy]
