# Diverse heads on the collages, over seeds.
recipe: ../recipes/collages.yaml
seeds: [1, 2, 3]
