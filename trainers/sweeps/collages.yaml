# The paper's table of the collages. The weights come from collages-heat-map.yaml and tuning/collages.yaml.
recipe: ../recipes/collages.yaml
settings: {diversity_weight: 0}
variants:
  plain: {}
  dropout: {head_dropout: 0.5}
  gradient L1: {regulariser: gradient_l1, regulariser_weight: 0.01}
  Jacobian: {regulariser: jacobian, regulariser_weight: 1}
  spectral: {regulariser: spectral, regulariser_weight: 0.01}
  dot 32: {diversity_similarity: dot, diversity_score: logit, diversity_weight: 0.01}
  overlap 8: {num_heads: 8, diversity_weight: 1}
  overlap 16: {num_heads: 16, diversity_weight: 1}
  overlap 32: {diversity_weight: 0.6}
  overlap 64: {num_heads: 64, diversity_weight: 3}
  overlap 96: {num_heads: 96, diversity_weight: 3}
seeds: [1, 2, 3]
report:
  - splits.test_mnist.heads.oracle
  - splits.test_svhn.heads.oracle
  - splits.test_fashion.heads.oracle
  - splits.test_cifar.heads.oracle
  - splits.test_*.heads.oracle
  - splits.test_*.accuracy
