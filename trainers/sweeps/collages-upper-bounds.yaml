# A plain head that is trained where one block alone tells the label. Read each row in the column of its own block.
recipe: ../recipes/collages.yaml
settings: {num_heads: 1, diversity_weight: 0}
grid:
  dataset_options.train_block: [mnist, svhn, fashion, cifar]
seeds: [1, 2, 3]
report:
  - splits.test_mnist.heads.control
  - splits.test_svhn.heads.control
  - splits.test_fashion.heads.control
  - splits.test_cifar.heads.control
