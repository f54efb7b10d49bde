# Two replicas of one bundle behind Ray Serve's proxy. docs/deploy.md has the commands.
http_options:
  host: 127.0.0.1  # 0.0.0.0 lets other machines in
  port: 8000

applications:
  - name: moeforge
    import_path: moeforge.serving.replicas:application
    args:
      bundle: /srv/bundles/granite-cpu-int8  # the same path on every node
      max_queue: 64
    deployments:
      - name: moeforge
        num_replicas: 2
        graceful_shutdown_timeout_s: 300
        ray_actor_options:
          num_cpus: 4  # a replica's threads
          num_gpus: 0  # 1 for a GPU bundle
