# Training rows under a synthetic bias, in short runs.
recipe: ../recipes/biased-snli-cpu.yaml
settings:
  per_device_train_batch_size: 128
  max_steps: 300
  penalty_weight: 10000
  penalty_warmup_steps: 180
  control: false
  dataset_options: {size: 60000, prevalence: 1.0, strengths: [0.7, 0.9], max_test_rows: 3000, hard_tests: false}
grid:
  method: [erm, irm]
  dataset_options.size: [6000, 20000, 60000]
seeds: [1, 2]
report: [splits.test_p00.accuracy]
