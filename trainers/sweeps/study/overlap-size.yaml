# The study's analysis of size, on overlap bias.
recipe: ../../recipes/overlap-mnli.yaml
settings:
  control: false
  dataset_options: {prevalence: 0.52}
  num_train_epochs: 69  # One epoch of warm-up and up to 68 after it.
  penalty_warmup_steps: 0.0145
grid:
  method: [erm, irm]
  dataset_options.size: [25000, 50000, 100000, 150000]
seeds: [1, 2, 3, 4, 5]
report: [splits.test_misaligned.macro_f1]
