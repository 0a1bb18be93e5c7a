# IRM and AFR on a natural bias, sized for a CPU. Each run holds its ERM control.
recipe: ../recipes/overlap-mnli-cpu.yaml
settings:
  sampling: shuffled
  dataset_options: {max_test_rows: 3000, hans_tests: false}
variants:
  irm: {}
  afr: {method: afr, afr_focus: 0.7, afr_strength: 0.3}  # Chosen on validation, with seed 100.
seeds: [1, 2]
report:
  - splits.test_unbiased.control.macro_f1
  - splits.test_unbiased.macro_f1
  - splits.test_aligned.control.macro_f1
  - splits.test_aligned.macro_f1
  - splits.test_misaligned.control.macro_f1
  - splits.test_misaligned.macro_f1
