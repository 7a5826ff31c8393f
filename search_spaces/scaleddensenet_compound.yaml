# Kanawade et al., "ScaledDenseNet: An Efficient Deep Learning Architecture for Skin Lesion
# Identification", 2023, pp. 977-983, doi:10.18280/ria.370419.
description: How to divide DenseNet's compute among depth, width and resolution
family: scaleddensenet

settings:
  base: {choice: [paper, densenet121]}
  # Depth, width and resolution scale by these coefficients to the power phi. A sample with
  # alpha * beta^2 * gamma^2 above 2 is mapped below 2, keeping the ratios of their logarithms.
  alpha: {log_uniform: [1, 2]}
  beta: {log_uniform: [1, 1.4142]}
  gamma: {log_uniform: [1, 1.4142]}
  phi: {int: [1, 3]}
  lr: 5e-4

first:
  - {base: paper, alpha: 1.05, beta: 1.0165, gamma: 1.0773, phi: 3}  # ScaledDenseNet
  - {base: paper, alpha: 1, beta: 1, gamma: 1, phi: 1}               # its unscaled base
  - {base: densenet121, alpha: 1, beta: 1, gamma: 1, phi: 1}         # DenseNet-121
  - {base: paper, alpha: 1.2, beta: 1.1, gamma: 1.15, phi: 1}        # EfficientNet's coefficients

presets:
  # The paper's procedure: a grid at phi = 1, and then phi for the best point.
  grid: &grid
    base: paper
    alpha: {choice: [1, 1.05, 1.2]}
    beta: {choice: [1, 1.0165, 1.1]}
    gamma: {choice: [1, 1.0773, 1.15]}
    phi: {choice: [1]}
    then: {phi: {choice: [2, 3]}}
  # The same grid at the paper's resolution. The paper states no training settings.
  paper:
    <<: *grid
    base: {choice: {paper: {resolution: 128}, densenet121: {resolution: 224}}}
