# Mateos Gonzalez, Jaramilla Nava, Sánchez Morales, García-Ramírez and Ramos-Aguilar, "Lightweight
# Deep Models for Dermatological Disease Detection: A Study on Instance Selection and Channel
# Optimization", arXiv:2504.01208, 2025.
description: Activation, color channels and instance selection for a 471K-parameter CNN
family: lightcnn

settings:
  activation: {choice: [relu, elu, gelu]}
  channels: {choice: [RGB, RG, RB]}
  kmeans_k: {choice: [null, 1000, 250]}  # the maximum images per class; null keeps all
  augment_smallest: {choice: [false, true]}
  class_balance: 0  # this space balances classes only with the two settings above

first:
  - {activation: relu}
  - {activation: elu}
  - {activation: gelu}
  - {activation: elu, kmeans_k: 1000, augment_smallest: true}  # the paper's best
  - {activation: elu, channels: RG}
  - {activation: elu, channels: RB}

presets:
  # The nine configurations of the paper's Table 1.
  paper: &paper
    kmeans_k: 1000
    augment_smallest: true
    resolution: 28
    epochs: 100
    patience: 10
    batch_size: 32
    optimizer: adamw
    lr: 1e-4
    weight_decay: 0
    schedule: constant
    warmup: 0
    clip_norm: 0
    norm_momentum: 0.01
    flip: none
    rotation: 0
    zoom: 0
    shift: 0
    lighting: 0
  # With the widths that the paper states, which do not match its parameter count.
  printed:
    <<: *paper
    width3: 128
