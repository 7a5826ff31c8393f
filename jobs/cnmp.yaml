description: "CNMP's study: how to fuse handcrafted and deep features"
space: cnmp_fusion
data: s3://YOUR_BUCKET/images
time: 2h
folds: 5
gpus: null  # per training: an integer, a fraction such as 0.25, or null for automatic
storage: s3://YOUR_BUCKET/runs
export: s3://YOUR_BUCKET/models/{run}
