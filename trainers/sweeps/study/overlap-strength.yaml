# The study's analysis of strength, on overlap bias.
recipe: ../../recipes/overlap-mnli.yaml
settings:
  control: false
  dataset_options: {prevalence: 0.52, size: 145576}
  num_train_epochs: 69  # One epoch of warm-up and up to 68 after it.
  penalty_warmup_steps: 0.0145
grid:
  method: [erm, irm]
  dataset_options.strengths: [[0.5, 0.7], [0.6, 0.8], [0.7, 0.9], [0.8, 1.0]]
seeds: [1, 2, 3, 4, 5]
report: [splits.test_misaligned.macro_f1]
