# The weights in ../pacs-ablation.yaml and ../pacs.yaml, on art's selection rows of a seed that no table reports.
recipe: ../../recipes/pacs-plain.yaml
settings: {diversity_weight: 0, dataset_options.selection_per_class: 30}
variants:
  plain: {}
  jacobian 0.1: {regulariser: jacobian, regulariser_weight: 0.1}
  jacobian 1: {regulariser: jacobian, regulariser_weight: 1}
  rectified 0.1: {regulariser: rectified, regulariser_weight: 0.1}
  rectified 1: {regulariser: rectified, regulariser_weight: 1}
  feature_gradient_l2 0.1: {regulariser: feature_gradient_l2, regulariser_weight: 0.1}
  feature_gradient_l2 1: {regulariser: feature_gradient_l2, regulariser_weight: 1}
  gradient_l1 0.003: {regulariser: gradient_l1, regulariser_weight: 0.003}
  gradient_l1 0.03: {regulariser: gradient_l1, regulariser_weight: 0.03}
  spectral 0.003: {regulariser: spectral, regulariser_weight: 0.003}
  spectral 0.1: {regulariser: spectral, regulariser_weight: 0.1}
  diverse 0.1: {diversity_weight: 0.1}
  diverse 1: {diversity_weight: 1}
  diverse 10: {diversity_weight: 10}
seeds: [100]
report: [splits.selection_shifted.heads.mean, splits.selection_shifted.heads.oracle]
