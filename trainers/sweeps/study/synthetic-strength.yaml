# The study's analysis of strength, on synthetic bias.
recipe: ../../recipes/biased-snli.yaml
settings: {control: false}
grid:
  method: [erm, irm]
  dataset_options.strengths: [[0.5, 0.7], [0.6, 0.8], [0.7, 0.9], [0.8, 1.0]]
seeds: [1, 2, 3, 4, 5]
report: [splits.test_p00.accuracy]
