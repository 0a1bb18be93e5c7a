# The paper's ablation, with art left out. The weights come from tuning/pacs.yaml.
recipe: ../recipes/pacs-plain.yaml
settings: {diversity_weight: 0}
variants:
  plain: {}
  Jacobian: {regulariser: jacobian, regulariser_weight: 0.1}
  rectified: {regulariser: rectified, regulariser_weight: 0.1}
  feature × gradient L2: {regulariser: feature_gradient_l2, regulariser_weight: 0.1}
  gradient L1: {regulariser: gradient_l1, regulariser_weight: 0.03}
  spectral: {regulariser: spectral, regulariser_weight: 0.003}
  diverse and spectral: {diversity_weight: 1, regulariser: spectral, regulariser_weight: 0.003}
  diverse: {diversity_weight: 1}
seeds: [1, 2, 3]
report: [splits.test.heads.mean, splits.test.heads.ensemble, splits.test.heads.oracle]
