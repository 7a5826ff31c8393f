description: The best model within the time limit, as an ensemble of linear probes and fine-tuned backbones
family: auto
strategy: portfolio

settings:
  backbone:
    choice:
      - efficientnet_b0.ra_in1k
      - vit_tiny_patch16_224.augreg_in21k_ft_in1k
      - resnet18.a1_in1k
      - convnext_tiny.fb_in22k_ft_in1k
      - tf_efficientnetv2_s.in21k_ft_in1k
      - vit_small_patch14_dinov2.lvd142m
      - densenet121.ra_in1k
      - mobilenetv3_large_100.ra_in1k
      - vit_base_patch14_dinov2.lvd142m
      - effpcnet
      - scaleddensenet
      - shufflenet
      - lightcnn
  depth: {choice: [0.66, 0.5, 1.0]}
  resolution_scale: {choice: [1.0, 0.75, 1.17]}
  mode:
    choice:
      fine_tune:
        lr_scale: {log_uniform: [0.25, 3]}
        class_balance: {choice: [0.5, 0, 1]}
        lighting: {choice: [0.15, 0.05, 0.3]}
        rotation: {choice: [15, 0, 40]}
        flip: {choice: [horizontal, both]}
      probe:
  weight_decay: 0.05

# Fine-tunes and linear probes are each tried in this order until their time is used. Consecutive
# entries have dissimilar architectures, so that even a short search gives a diverse ensemble.
first:
  - {backbone: vit_tiny_patch16_224.augreg_in21k_ft_in1k, resolution_scale: 1.17, lr_scale: 1}
  - {backbone: efficientnet_b0.ra_in1k, lr_scale: 1}
  - {backbone: convnext_tiny.fb_in22k_ft_in1k, resolution_scale: 0.75, lr_scale: 1}
  - {backbone: resnet18.a1_in1k, lr_scale: 1}
  - {backbone: tf_efficientnetv2_s.in21k_ft_in1k, resolution_scale: 0.75, lr_scale: 0.5}
  - {backbone: vit_tiny_patch16_224.augreg_in21k_ft_in1k, depth: 0.5, resolution_scale: 1.17, lr_scale: 1}
  - {backbone: mobilenetv3_large_100.ra_in1k, resolution_scale: 1.17, lr_scale: 1}
  - {mode: probe, backbone: vit_tiny_patch16_224.augreg_in21k_ft_in1k, resolution_scale: 1.17}
  - {mode: probe, backbone: convnext_tiny.fb_in22k_ft_in1k, resolution_scale: 0.75}
  - {mode: probe, backbone: vit_small_patch14_dinov2.lvd142m}
  - {mode: probe, backbone: resnet18.a1_in1k}
  - {mode: probe, backbone: densenet121.ra_in1k}
  - {mode: probe, backbone: efficientnet_b0.ra_in1k, depth: 1.0}
