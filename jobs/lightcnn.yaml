description: "The lightweight CNN's study: activations, channels and instance selection"
space: lightcnn_activation
data: medmnist:dermamnist
time: 2h
repeats: 3
gpus: 0.25
storage: s3://YOUR_BUCKET/runs
export: s3://YOUR_BUCKET/models/{run}
