family: auto
strategy: portfolio
settings:
  backbone: {choice: [test_resnet, test_efficientnet, test_convnext]}
  mode: probe
  pretrained: false
  resolution: 32
first: [{backbone: test_resnet}, {backbone: test_efficientnet}]
