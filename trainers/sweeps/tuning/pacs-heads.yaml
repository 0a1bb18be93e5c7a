# Other heads and penalties than those of the recipe, on the selection rows of all four styles.
recipe: ../../recipes/pacs-plain.yaml
settings: {dataset_options.selection_per_class: 60}
variants:
  plain: {diversity_weight: 0}
  diverse 0.3: {diversity_weight: 0.3}
  diverse 1: {}
  probability 10: {diversity_score: probability, diversity_weight: 10}
  cosine 1: {diversity_similarity: cosine}
  MLP plain: {head_hidden_sizes: [16], diversity_weight: 0}
  MLP diverse 1: {head_hidden_sizes: [16]}
grid:
  dataset_options.test_domain: [art_painting, cartoon, photo, sketch]
seeds: [100]
mean_over: dataset_options.test_domain
report: [splits.selection_shifted.heads.mean, splits.selection_shifted.heads.oracle]
