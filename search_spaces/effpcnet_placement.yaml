# Yue, Liu and Li, "Eff-PCNet: An Efficient Pure CNN Network for Medical Image Classification",
# Applied Sciences 13(16):9226, 2023, doi:10.3390/app13169226.
description: The placement of Eff-PCNet's M2C and Rep-C blocks in EfficientNetV2-S
family: effpcnet

settings:
  # Slot 0 follows the stem, and slot n follows stage n; null omits the block.
  m2c_slot: {choice: [null, 0, 1, 2, 3, 4, 5, 6]}
  repc_slot: {choice: [null, 0, 1, 2, 3, 4, 5, 6]}
  # Has an effect only if both blocks are in the same slot.
  order: {choice: [m2c_first, repc_first]}

# The placements in the paper's tables.
first:
  - {m2c_slot: 3, repc_slot: 4}        # Eff-PCNet
  - {m2c_slot: null, repc_slot: null}  # the backbone alone
  - {m2c_slot: 3, repc_slot: null}
  - {m2c_slot: null, repc_slot: 4}
  - {m2c_slot: 2, repc_slot: 4}
  - {m2c_slot: 5, repc_slot: 4}
  - {m2c_slot: 3, repc_slot: 2}
  - {m2c_slot: 3, repc_slot: 5}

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
