# ray up cluster.yaml, from this folder: a CPU head, and GPU workers that come and go. See docs/operations/cluster.md.
cluster_name: stagegraph
auth_mode: token
max_workers: 16
idle_timeout_minutes: 5

# The launcher's security group admits SSH and the cluster's own nodes, and nothing else.
provider: {type: aws, region: us-west-2, cache_stopped_nodes: true} # a stopped node keeps its weights and kernels
auth: {ssh_user: ubuntu}

docker:
  image: YOUR_REGISTRY/stagegraph:0.1.0 # built from the Dockerfile
  container_name: stagegraph
  run_options: ["--ulimit nofile=65536:65536", "--volume stagegraph-models:/models"]
  head_run_options: ["--volume stagegraph-data:/data"] # jobs are kept here, unless STAGEGRAPH_DATABASE is set
  worker_run_options: ["--gpus all"] # the launcher adds only --runtime=nvidia, which by itself shows no GPU

# Copied to every node by each `ray up`. deploy/secrets.env may set HF_TOKEN, STAGEGRAPH_API_KEYS and STAGEGRAPH_DATABASE.
file_mounts: {/app/deploy: deploy}

head_node_type: ray.head.default
available_node_types:
  ray.head.default:
    resources: {}
    node_config:
      InstanceType: m6i.2xlarge
      # An Ubuntu AMI with Docker, NVIDIA's container toolkit and driver 580 or later. Ray's own default is too old.
      ImageId: &ami YOUR_AMI
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 300}}]
  gpu:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6e.2xlarge # one L40S, 48 GB
      ImageId: *ami
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 300}}]

initialization_commands: [] # for a private registry, a `docker login` that needs no input
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    set -a; test -f /app/deploy/secrets.env && . /app/deploy/secrets.env;
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
  - serve deploy /app/deploy/serve.yaml
worker_start_ray_commands:
  - ray stop
  - >-
    set -a; test -f /app/deploy/secrets.env && . /app/deploy/secrets.env;
    ray start --address=$RAY_HEAD_IP:6379
