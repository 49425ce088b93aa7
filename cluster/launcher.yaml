# For Ray's cluster launcher on AWS. Set the image, the machine image and the instance profiles. Then:
#   ray get-auth-token --generate > /dev/null
#   ray up cluster/launcher.yaml
#   ray dashboard cluster/launcher.yaml     # an SSH tunnel to http://127.0.0.1:8265
#   webly submit job.yaml --address http://127.0.0.1:8265
cluster_name: webly
max_workers: 24
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

docker:
  image: YOUR-REGISTRY/webly:0.3.0
  container_name: webly
  run_options:
    - --env RAY_AUTH_MODE=token
    - --ulimit nofile=65536:65536
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

head_node_type: head
available_node_types:
  decode:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 16}
    node_config: &node
      InstanceType: m7i.4xlarge
      ImageId: ami-YOUR-IMAGE  # with Docker and NVIDIA's driver 580 or later, such as a Deep Learning AMI
      IamInstanceProfile: {Name: YOUR-WORKER-PROFILE}  # with access to the job's bucket and the image's registry
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 0, GPU: 1}  # its cores feed its card, and no demand for CPUs can start it
    node_config:
      <<: *node
      InstanceType: g6.2xlarge
  head:
    resources: {CPU: 0}
    node_config:
      <<: *node
      InstanceType: m7i.2xlarge
      IamInstanceProfile: {Name: YOUR-HEAD-PROFILE}  # with the same access, and head-policy.json
initialization_commands:  # on each node, before its image is pulled; remove this for a public image
  - aws ecr get-login-password --region us-east-1 | docker login --username AWS --password-stdin YOUR-REGISTRY
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
