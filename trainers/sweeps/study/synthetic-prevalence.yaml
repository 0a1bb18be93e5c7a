# The study's analysis of prevalence, on synthetic bias.
recipe: ../../recipes/biased-snli.yaml
settings: {control: false}
grid:
  method: [erm, irm]
  dataset_options.prevalence: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 1.0]
seeds: [1, 2, 3, 4, 5]
report: [splits.test_p00.accuracy]
