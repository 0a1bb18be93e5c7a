# ERM against IRM on the toy task.
recipe: ../recipes/toy.yaml
settings: {control: false}
grid:
  method: [erm, irm]
seeds: [1, 2, 3, 4, 5]
report: [splits.train.accuracy, splits.test.accuracy]
