description: Fine-tune a pretrained timm model; --set backbone=NAME selects any other
family: timm

settings:
  backbone: {choice: [resnet18.a1_in1k, mobilenetv3_large_100.ra_in1k, efficientnet_b0.ra_in1k]}
  lr: {log_uniform: [2e-4, 4e-3]}
  class_balance: {choice: [0, 0.5, 1]}

first:
  - {backbone: resnet18.a1_in1k, lr: 1e-3, class_balance: 0.5}
  - {backbone: mobilenetv3_large_100.ra_in1k, lr: 1e-3, class_balance: 0.5}
  - {backbone: efficientnet_b0.ra_in1k, lr: 1e-3, class_balance: 0.5}
