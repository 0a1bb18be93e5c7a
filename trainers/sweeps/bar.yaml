# The paper's table of BAR, on the original ResNet-50 weights. The weights of the penalties come from tuning/bar.yaml.
recipe: ../recipes/bar.yaml
settings: {model_name_or_path: timm/resnet50.tv_in1k, num_heads: 64, diversity_weight: 0}
variants:
  plain: {}
  Jacobian: {regulariser: jacobian, regulariser_weight: 0.1}
  feature × gradient L2: {regulariser: feature_gradient_l2, regulariser_weight: 0.1}
  feature × gradient L1: {regulariser: feature_gradient_l1, regulariser_weight: 0.001}
  spectral: {regulariser: spectral, regulariser_weight: 0.03}
  diverse 8: {num_heads: 8, diversity_weight: 1}
  diverse 64: {diversity_weight: 1}
  dot 8: {num_heads: 8, diversity_similarity: dot, diversity_score: logit, diversity_weight: 0.01}
  probability 8: {num_heads: 8, diversity_score: probability, diversity_weight: 10}
seeds: [1, 2, 3]
report: [splits.test.heads.mean, splits.test.heads.ensemble, splits.test.heads.oracle]
