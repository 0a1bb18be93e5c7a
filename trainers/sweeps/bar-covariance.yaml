# The penalty in the covariance, on BAR. The weights were chosen on the selection rows of another seed.
recipe: ../recipes/bar.yaml
settings: {model_name_or_path: timm/resnet50.tv_in1k, diversity_similarity: dot, diversity_space: covariance, audit: false}
variants:
  plain MLP: {diversity_weight: 0}
  diverse MLP: {diversity_weight: 0.03}
  plain linear: &linear {head_hidden_sizes: [], learning_rate: 3.0e-3, max_steps: 500, diversity_weight: 0}
  diverse linear: {<<: *linear, diversity_weight: 0.01}
seeds: [1, 2, 3]
report: [splits.test.heads.mean, splits.test.heads.ensemble, splits.test.heads.oracle]
