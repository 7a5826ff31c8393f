description: The components of all five papers, combined on ScaledDenseNet
family: hybrid

settings:
  # Compound scaling. As in scaleddensenet_compound, alpha * beta^2 * gamma^2 is at most 2.
  phi: 1
  alpha: {log_uniform: [1, 2]}
  beta: {log_uniform: [1, 1.4142]}
  gamma: {log_uniform: [1, 1.4142]}
  # Placement. Slot 0 follows the stem, and slot n follows dense block n.
  m2c_slot: {choice: [null, 0, 1, 2, 3, 4]}
  repc_slot: {choice: [null, 0, 1, 2, 3, 4]}
  activation: {choice: [relu, elu, gelu]}
  attention: {choice: [none, se, sk]}
  fusion: {choice: [none, lambda, mlp]}
  lr: 5e-4

first:
  - {alpha: 1, beta: 1, gamma: 1}  # the backbone alone
  # The best setting of each paper.
  - {alpha: 1.1576, beta: 1.0503, gamma: 1.2502, m2c_slot: 1, repc_slot: 2, activation: elu,
     attention: se, fusion: mlp}

presets:
  # No paper has this model: ScaledDenseNet's resolution, with Eff-PCNet's training settings.
  paper:
    resolution: 128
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
