# ray up cluster/aws.yaml
# First set the image, the store and the region, and create the two instance profiles and the secret
# that docs/deployment.md describes. `ray down` terminates the instances.
cluster_name: stedit
max_workers: 9
idle_timeout_minutes: 15

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: stedit:latest
  container_name: stedit
  run_options:
    - --ulimit nofile=65536:65536
    - --ulimit memlock=-1
    - --env NVIDIA_VISIBLE_DEVICES=all  # The launcher does not pass --gpus to Docker.
    - --env STEDIT_STORE=s3://your-bucket/stedit
    - --env AWS_DEFAULT_REGION=us-west-2

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      IamInstanceProfile: {Name: stedit-head}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  data:
    min_workers: 1
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: m6i.8xlarge
      ImageId: *image
      IamInstanceProfile: {Name: stedit-worker}
      BlockDeviceMappings: *disk
  # 8 A100s of 80 GB. It starts when a job with train.wait_minutes requests GPUs.
  gpu:
    min_workers: 0
    max_workers: 1
    resources: {CPU: 96, GPU: 8}
    node_config:
      InstanceType: p4de.24xlarge
      ImageId: *image
      IamInstanceProfile: {Name: stedit-worker}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 500, VolumeType: gp3, Iops: 4000, Throughput: 1000, Encrypted: true}

# The image contains everything that Ray's default commands would install.
setup_commands: []
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    python /opt/stedit/cluster/aws_secrets.py stedit
    ray start --head --port=6379 --autoscaling-config=$HOME/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - python /opt/stedit/cluster/aws_secrets.py stedit ray start --address=$RAY_HEAD_IP:6379
