# `ray up clusters/aws.yaml` starts a head node. Spot GPU workers autoscale with the workload.
# `ray dashboard clusters/aws.yaml` forwards the dashboard over SSH.
cluster_name: automed
auth_mode: token  # `ray up` sends ~/.ray/auth_token to the nodes
max_workers: 8
idle_timeout_minutes: 3

provider:
  type: aws
  region: us-east-1
  use_internal_ips: true  # run `ray up` inside the VPC, or over a VPN
  cache_stopped_nodes: false  # a stopped node's disk would keep its copy of the images

auth:
  ssh_user: ubuntu

# These run on each new host, before the image is pulled.
initialization_commands:
  - >-
    test "$(id -u)" = 1000 ||
    { echo "ssh_user must have UID 1000, or the container cannot read the token." >&2; exit 1; }
  # For ECR: YOUR_REGISTRY is ACCOUNT.dkr.ecr.REGION.amazonaws.com. A public image needs no login.
  - >-
    aws ecr get-login-password --region us-east-1 |
    docker login --username AWS --password-stdin YOUR_REGISTRY

docker:
  image: YOUR_REGISTRY/automed:0.1.0
  container_name: automed
  # Pull only a missing image. A second `ray up` would pull before it renews the 12-hour login.
  pull_before_run: false
  head_run_options: ["--env=AUTOMED_NODES=nodes=8,cpus=4,gpus=1"]  # the maximum size of `gpu`
  worker_run_options: ["--gpus=all"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      ImageId: ami-YOUR_IMAGE  # Ubuntu with Docker, the AWS CLI, NVIDIA's driver and container toolkit
      SubnetIds: [subnet-YOUR_PRIVATE_SUBNET]
      # Allow only traffic within the group, and SSH from your network. Ray's default allows all SSH.
      SecurityGroupIds: [sg-YOUR_GROUP]
      IamInstanceProfile: {Name: YOUR_HEAD_ROLE}  # with aws-head-policy.json
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g6.xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: ami-YOUR_IMAGE
      SubnetIds: [subnet-YOUR_PRIVATE_SUBNET]
      SecurityGroupIds: [sg-YOUR_GROUP]
      IamInstanceProfile: {Name: YOUR_WORKER_ROLE}  # only to pull the image
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings: *disk

setup_commands: []  # the image contains all dependencies
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379
    --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
