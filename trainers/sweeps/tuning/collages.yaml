# The weights of the baselines and of the published formula, on selection rows of a seed that no table reports.
recipe: ../../recipes/collages.yaml
settings: {dataset_options.selection_size: 4096, num_heads: 8, diversity_weight: 0}
variants:
  gradient L1 0.01: {regulariser: gradient_l1, regulariser_weight: 0.01}
  gradient L1 0.1: {regulariser: gradient_l1, regulariser_weight: 0.1}
  Jacobian 0.1: {regulariser: jacobian, regulariser_weight: 0.1}
  Jacobian 1: {regulariser: jacobian, regulariser_weight: 1}
  spectral 0.01: {regulariser: spectral, regulariser_weight: 0.01}
  spectral 0.3: {regulariser: spectral, regulariser_weight: 0.3}
  dot 0.001: &dot {num_heads: 32, diversity_similarity: dot, diversity_score: logit, diversity_weight: 0.001}
  dot 0.01: {<<: *dot, diversity_weight: 0.01}
  dot 0.1: {<<: *dot, diversity_weight: 0.1}
  dot 1: {<<: *dot, diversity_weight: 1}
  dot 10: {<<: *dot, diversity_weight: 10}
  dot 100: {<<: *dot, diversity_weight: 100}
seeds: [100]
report: [splits.selection_*.heads.oracle]
