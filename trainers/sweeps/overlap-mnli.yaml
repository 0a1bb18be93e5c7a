# ERM against IRM on a natural bias, sized for a CPU.
recipe: ../recipes/overlap-mnli-cpu.yaml
grid:
  method: [erm, irm]
seeds: [1, 2]
report:
  - splits.test_unbiased.macro_f1
  - splits.test_aligned.macro_f1
  - splits.test_misaligned.macro_f1
  - splits.test_hans_lexical_overlap.accuracy
  - splits.test_hans_subsequence.accuracy
  - splits.test_hans_constituent.accuracy
