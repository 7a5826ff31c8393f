# Fang, Yang, Wang, Liu and Liu, "An Improved Image Classification Method for Cervical Precancerous
# Lesions Based on ShuffleNet", Computational Intelligence and Neuroscience, 2022,
# doi:10.1155/2022/9675628.
description: Whether SE or SK attention improves ShuffleNet V2
family: shufflenet

settings:
  attention: {choice: [none, se, sk]}
  width: {choice: [1.0, 0.5, 1.5]}
  reduction: {choice: [16, 4]}  # has an effect only with attention
  lr: 2.5e-3

first:
  - {attention: se}
  - {attention: sk}
  - {attention: none}

presets:
  paper:
    width: 1.0
    reduction: 16
    resolution: 224
    epochs: 100
    batch_size: 32
    optimizer: sgd
    lr: 0.05
    weight_decay: 1e-4
    schedule: cosine
    warmup: 0
    clip_norm: 0
    class_balance: 0
    flip: both
    rotation: 0
    lighting: 0
