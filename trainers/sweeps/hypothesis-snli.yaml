# IRM on a natural bias, sized for a CPU. Each run holds its ERM control.
recipe: ../recipes/hypothesis-snli-cpu.yaml
settings:
  dataset_options: {max_test_rows: 3000, hard_tests: false}
seeds: [1, 2]
report:
  - splits.test_unbiased.control.accuracy
  - splits.test_unbiased.accuracy
  - splits.test_aligned.control.accuracy
  - splits.test_aligned.accuracy
  - splits.test_misaligned.control.accuracy
  - splits.test_misaligned.accuracy
