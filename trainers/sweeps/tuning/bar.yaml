# The weights in ../bar.yaml, on selection rows of a seed that no table reports.
recipe: ../../recipes/bar.yaml
settings:
  model_name_or_path: timm/resnet50.tv_in1k
  num_heads: 8
  diversity_weight: 0
  dataset_options.selection_per_class: 20
variants:
  plain: {}
  jacobian 0.1: {regulariser: jacobian, regulariser_weight: 0.1}
  jacobian 1: {regulariser: jacobian, regulariser_weight: 1}
  jacobian 10: {regulariser: jacobian, regulariser_weight: 10}
  feature_gradient_l2 0.1: {regulariser: feature_gradient_l2, regulariser_weight: 0.1}
  feature_gradient_l2 1: {regulariser: feature_gradient_l2, regulariser_weight: 1}
  feature_gradient_l2 10: {regulariser: feature_gradient_l2, regulariser_weight: 10}
  feature_gradient_l1 0.001: {regulariser: feature_gradient_l1, regulariser_weight: 0.001}
  feature_gradient_l1 0.01: {regulariser: feature_gradient_l1, regulariser_weight: 0.01}
  feature_gradient_l1 0.1: {regulariser: feature_gradient_l1, regulariser_weight: 0.1}
  spectral 0.003: {regulariser: spectral, regulariser_weight: 0.003}
  spectral 0.03: {regulariser: spectral, regulariser_weight: 0.03}
  spectral 0.3: {regulariser: spectral, regulariser_weight: 0.3}
  diverse 0.1: {diversity_weight: 0.1}
  diverse 0.3: {diversity_weight: 0.3}
  diverse 1: {diversity_weight: 1}
  diverse 3: {diversity_weight: 3}
  dot 0.01: {diversity_similarity: dot, diversity_score: logit, diversity_weight: 0.01}
  dot 1: {diversity_similarity: dot, diversity_score: logit, diversity_weight: 1}
  squared 1: {diversity_similarity: squared, diversity_weight: 1}
  cosine 1: {diversity_similarity: cosine, diversity_weight: 1}
  probability 10: {diversity_score: probability, diversity_weight: 10}
seeds: [100]
report: [splits.selection_shifted.heads.mean, splits.selection_shifted.heads.oracle]
