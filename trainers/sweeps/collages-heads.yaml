# Each head's training curve and gradient map, without the penalty and with it. The pictures go into OUT/heads/.
recipe: ../recipes/collages.yaml
settings: {head_figures: true}
grid:
  diversity_weight: [0, 0.6]
seeds: [1]
report: [splits.test_*.heads.oracle]
