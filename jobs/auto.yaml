description: "The best model in an hour"
space: auto
data: s3://YOUR_BUCKET/images
time: 1h
gpus: null  # per training: an integer, a fraction such as 0.25, or null for automatic
storage: s3://YOUR_BUCKET/runs
export: s3://YOUR_BUCKET/models/{run}
