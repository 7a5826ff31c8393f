description: "ShuffleNet's study: no attention, SE or SK?"
space: shufflenet_attention
data: s3://YOUR_BUCKET/images
time: 4h
repeats: 3
gpus: null  # per training: an integer, a fraction such as 0.25, or null for automatic
storage: s3://YOUR_BUCKET/runs
export: s3://YOUR_BUCKET/models/{run}
