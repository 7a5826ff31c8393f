# Yue, Liu and Li, "Eff-PCNet: An Efficient Pure CNN Network for Medical Image Classification",
# Applied Sciences 13(16):9226, 2023, doi:10.3390/app13169226.
description: The internal settings of Eff-PCNet's M2C and Rep-C blocks, in the paper's slots
family: effpcnet

settings:
  m2c_share: {choice: [0.375, 0.1875, 0.75]}
  m2c_square_kernel: {choice: [3, 5, 7]}
  m2c_band_kernel: {choice: [11, 7, 15]}
  m2c_mlp_ratio: {choice: [4, 0, 2, 6]}  # 0 omits the MLP
  repc_hidden_ratio: {choice: [4, 2, 3, 6]}
  repc_se_ratio: {choice: [0.25, 0.125, 0.75]}

first:
  - {m2c_mlp_ratio: 4}                           # the default interpretation of the paper
  - {repc_hidden_ratio: 3, repc_se_ratio: 0.75}  # also matches its parameter counts
  - {m2c_mlp_ratio: 0}                           # M2C as the paper's text describes it

presets:
  paper:
    pretrained: false
    resolution: 224
    epochs: 300
    batch_size: 32
    optimizer: adamw
    lr: 1e-4
    weight_decay: 0.01
    schedule: wave
    warmup: 0
    clip_norm: 0
    class_balance: 0
    label_smoothing: 0
    flip: horizontal
    rotation: 0
    lighting: 0
