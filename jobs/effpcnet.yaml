description: "Eff-PCNet's study: where do M2C and Rep-C help?"
space: effpcnet_placement
data: s3://YOUR_BUCKET/ham10000/HAM10000_metadata.csv
time: 8h
repeats: 3
gpus: null  # per training: an integer, a fraction such as 0.25, or null for automatic
storage: s3://YOUR_BUCKET/runs
export: s3://YOUR_BUCKET/models/{run}
