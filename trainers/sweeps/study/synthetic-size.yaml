# The study's analysis of size, on synthetic bias.
recipe: ../../recipes/biased-snli.yaml
settings: {control: false}
grid:
  method: [erm, irm]
  dataset_options.size: [25000, 50000, 100000, 200000, 300000, 400000, 500000]
seeds: [1, 2, 3, 4, 5]
report: [splits.test_p00.accuracy]
