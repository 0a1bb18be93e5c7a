# The study's analysis of strength, on hypothesis bias.
recipe: ../../recipes/hypothesis-snli.yaml
settings:
  control: false
  dataset_options: {prevalence: 0.82, size: 152638}
grid:
  method: [erm, irm]
  dataset_options.strengths: [[0.5, 0.7], [0.6, 0.8], [0.7, 0.9], [0.8, 1.0]]
seeds: [1, 2, 3, 4, 5]
report: [splits.test_misaligned.accuracy]
