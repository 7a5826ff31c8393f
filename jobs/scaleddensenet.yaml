description: "ScaledDenseNet's study: how to divide compute among depth, width and resolution"
space: scaleddensenet_compound
data: s3://YOUR_BUCKET/images
time: 8h
set: {preset: grid}
gpus: null  # per training: an integer, a fraction such as 0.25, or null for automatic
storage: s3://YOUR_BUCKET/runs
export: s3://YOUR_BUCKET/models/{run}
