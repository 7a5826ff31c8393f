description: The papers' baseline networks, all with the same training settings
family: timm

settings:
  backbone:
    choice:
      resnet18.a1_in1k:
      densenet121.ra_in1k:
      tf_efficientnetv2_s.in21k_ft_in1k:
      mobilenetv3_large_100.ra_in1k:
      regnety_008.pycls_in1k:
      repvgg_a0.rvgg_in1k:
      fasternet_t0.in1k:
      vit_tiny_patch16_224.augreg_in21k_ft_in1k:
      swin_tiny_patch4_window7_224.ms_in1k:
      mixer_b16_224.goog_in21k_ft_in1k: {resolution: 224}  # its weights fit only 224 px

# Every backbone is an initial configuration, so that none is pruned.
first:
  - {backbone: resnet18.a1_in1k}
  - {backbone: densenet121.ra_in1k}
  - {backbone: tf_efficientnetv2_s.in21k_ft_in1k}
  - {backbone: mobilenetv3_large_100.ra_in1k}
  - {backbone: regnety_008.pycls_in1k}
  - {backbone: repvgg_a0.rvgg_in1k}
  - {backbone: fasternet_t0.in1k}
  - {backbone: vit_tiny_patch16_224.augreg_in21k_ft_in1k}
  - {backbone: swin_tiny_patch4_window7_224.ms_in1k}
  - {backbone: mixer_b16_224.goog_in21k_ft_in1k}

presets:
  # The training settings of Eff-PCNet, whose paper compares with most of these networks.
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
