# Roundhouse on machines that you reach by SSH. It has never been run.
# docs/cluster.md says what each machine needs. Replace the addresses, the user and the image.
cluster_name: roundhouse
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: ubuntu # with uid 1000, like the image's user, who must read the files that Ray copies in
  ssh_private_key: ~/.ssh/roundhouse # it is copied to the head, which starts the workers

docker:
  image: roundhouse:0.2.0
  container_name: roundhouse
  pull_before_run: false # an image that is missing is still pulled
  run_options:
    - --ulimit nofile=65536:65536
    - --volume /shared:/shared
    - --env-file /etc/roundhouse/keys.env
    - --env NVIDIA_VISIBLE_DEVICES=all # without these two, NVIDIA's runtime shows the container no GPU
    - --env NVIDIA_DRIVER_CAPABILITIES=compute,utility
    - --env HF_HOME=/shared/hub
    - --env RAY_USAGE_STATS_ENABLED=0
    - --env RAY_SERVE_THROUGHPUT_OPTIMIZED=1
    - --env RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH=2147483647
    - --env RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE=1
    - --env RAY_SERVE_ENABLE_HA_PROXY=1
    - --env RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S=3600
    - --env RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S=60

file_mounts:
  /tmp/roundhouse: cluster # a folder, as a container would not see changes to a single mounted file

setup_commands:
  # Without a key, the server would refuse to start. This finds that out sooner.
  - test -n "$ROUNDHOUSE_API_KEY"

head_setup_commands:
  - mkdir -p /shared/adapters
  - roundhouse check /tmp/roundhouse/serve_config.yaml

# These run inside the container, where the only Ray is ours.
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --num-cpus=0 --autoscaling-config=~/ray_bootstrap_config.yaml
  - serve deploy /tmp/roundhouse/serve_config.yaml

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
