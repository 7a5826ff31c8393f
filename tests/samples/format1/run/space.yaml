
family: timm
settings:
  backbone: test_efficientnet
  pretrained: false
  resolution: 32
  lr: {log_uniform: [1e-5, 2e-2]}
first:
  - {lr: 5e-3}
  - {lr: 1e-2}
  - {lr: 2e-3}
