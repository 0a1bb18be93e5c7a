# Diverse heads on BAR beside as many plain ones, with the newer ResNet-50 weights of the recipe.
recipe: ../recipes/bar.yaml
grid:
  diversity_weight: [0, 1.0]
seeds: [1, 2, 3]
report:
  - splits.test.heads.control
  - splits.test.heads.mean
  - splits.test.heads.ensemble
  - splits.test.heads.oracle
  - splits.test_shifted.heads.control
  - splits.test_shifted.accuracy
