# ray up cluster.yaml: a CPU head, and GPU workers that come and go. See docs/cluster.md.
cluster_name: stagegraph
auth_mode: token
max_workers: 16
idle_timeout_minutes: 5

# The launcher's security group admits SSH and the cluster's own nodes, and nothing else.
provider: {type: aws, region: us-west-2, cache_stopped_nodes: true} # a stopped node keeps its model cache
auth: {ssh_user: ubuntu}

docker:
  image: YOUR_REGISTRY/stagegraph:0.1.0 # built from the Dockerfile
  container_name: stagegraph
  run_options: ["--ulimit nofile=65536:65536", "--volume stagegraph-models:/models"]
  # stagegraph.env may set STAGEGRAPH_API_KEYS and STAGEGRAPH_DATABASE. Without the second, jobs are kept in /data.
  head_run_options: ["--env-file /home/ubuntu/stagegraph.env", "--volume stagegraph-data:/data"]

head_node_type: ray.head.default
available_node_types:
  ray.head.default:
    resources: {}
    node_config:
      InstanceType: m6i.2xlarge
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 300}}]
  gpu:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6e.2xlarge # one L40S, 48 GB
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 300}}]

initialization_commands: ["(umask 077; touch /home/ubuntu/stagegraph.env)"]
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
  - serve deploy /app/deploy/serve.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
