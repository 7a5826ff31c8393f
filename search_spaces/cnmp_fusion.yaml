# Lai and Deng, "Medical Image Classification Based on Deep Features Extracted by Deep Model and
# Statistic Feature Fusion with Multilayer Perceptron", Computational Intelligence and
# Neuroscience, 2018, doi:10.1155/2018/2061516.
description: Whether texture and color statistics improve on deep features, and how to fuse them
family: cnmp

# No searched setting affects the backbone, so it is trained once for all trials.
settings:
  patch_size: 0.85
  first_patch: whole  # so that a prediction always includes the image's edges
  fusion:
    choice:
      mlp: {fusion_width: {choice: [512, 128, 256, 1024]}}
      lambda: {fusion_lambda: {choice: [0.5, 0.1, 0.2, 0.3, 0.4, 0.6, 0.7, 0.8, 0.9]}}
      none:  # the backbone's own classifier
      svm_handcrafted:
      svm_both:
      kpca:
  patches: {choice: [1, 2, 4, 8]}

# The rows of the paper's Table 5.
first:
  - {fusion: mlp, patches: 2}
  - {fusion: lambda, patches: 2}
  - {fusion: none, patches: 2}
  - {fusion: svm_handcrafted, patches: 2}
  - {fusion: svm_both, patches: 2}
  - {fusion: kpca, patches: 2}

presets:
  paper:
    trunk: coding_network
    patch_size: 0.6667
    first_patch: centre
    patches: {choice: [1, 2, 4, 8, 16]}
    epochs: 45
    batch_size: 32
    optimizer: sgd
    lr: 0.01
    weight_decay: 5e-4
    schedule: cosine
    warmup: 0
    clip_norm: 0
    class_balance: 0
    flip: both
    rotation: 0
    zoom: 0
    shift: 0
    lighting: 0
