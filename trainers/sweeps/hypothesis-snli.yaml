# ERM against IRM on a natural bias, sized for a CPU.
recipe: ../recipes/hypothesis-snli-cpu.yaml
grid:
  method: [erm, irm]
seeds: [1, 2]
report:
  - splits.test_unbiased.accuracy
  - splits.test_aligned.accuracy
  - splits.test_misaligned.accuracy
