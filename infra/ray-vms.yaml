# A cluster of AWS machines for `ray up`: a head without a GPU, and spot GPU workers on demand.
# Set the Docker image, the machine image and the two roles first; docs/deployment.md says how.
cluster_name: crossfuse
auth_mode: token
max_workers: 8
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: crossfuse:cuda
  container_name: crossfuse
  run_options:
    - --ulimit nofile=65536:65536

head_node_type: head
available_node_types:
  head:
    # Only drivers run here.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      # Ubuntu with Docker and NVIDIA's driver. Ray's default image is too old for CUDA 13.
      ImageId: &machine ami-REPLACE
      # Roles, so that no key is stored here.
      IamInstanceProfile: {Name: crossfuse-head}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  gpu:
    min_workers: 0
    max_workers: 8
    # For NVLink, take a host of eight cards, such as p4d.24xlarge: {CPU: 96, GPU: 8}.
    resources: {CPU: 16, GPU: 1}
    node_config:
      InstanceType: g6.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *machine
      IamInstanceProfile: {Name: crossfuse-worker}
      BlockDeviceMappings: *disk

# The image has everything. Ray's defaults would install a nightly build over it.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# The dashboard stays on the head's loopback: `ray dashboard infra/ray-vms.yaml` tunnels to it.
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
