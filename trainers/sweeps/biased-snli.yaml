# The penalty on all layers, with the study's weight, against the default. Each run holds its ERM control.
recipe: ../recipes/biased-snli-cpu.yaml
variants:
  last layer: {}
  all layers: {penalty_weight: 10000, penalty_warmup_steps: 0.5}
seeds: [1, 2, 3]
report: [splits.test_p00.control.accuracy, splits.test_p00.accuracy, splits.test_p33.accuracy, splits.test_p80.accuracy]
