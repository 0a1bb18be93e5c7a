# ERM against IRM on synthetic bias, after the same number of updates.
recipe: ../recipes/biased-snli-cpu.yaml
grid:
  method: [erm, irm]
seeds: [1, 2, 3]
