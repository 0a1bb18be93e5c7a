# Heads × λ on the collages, and accuracy against λ. The weights in collages.yaml are its best on the selection rows.
recipe: ../recipes/collages.yaml
settings: {dataset_options.selection_size: 4096}
grid:
  num_heads: [8, 16, 32, 64, 96]
  diversity_weight: [0.1, 0.3, 0.6, 1, 3]
seeds: [100]
report: [splits.selection_*.heads.oracle]
plot: {x: diversity_weight, y: num_heads}
