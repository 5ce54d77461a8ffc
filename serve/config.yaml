# serve deploy serve/config.yaml
# Every node needs stedit, STEDIT_TOKEN, and STEDIT_STORE or a store in args.
proxy_location: HeadOnly
http_options: {host: 127.0.0.1, port: 8000}  # 0.0.0.0 accepts remote connections.
applications:
  - name: stedit
    import_path: stedit.serving.app:build
    args: {model: best, queue: 128, batch: 8}
    deployments:
      - name: editor
        ray_actor_options:  # This replaces all of the application's own options.
          num_cpus: 1
          num_gpus: 0  # A FLUX model needs 1.
          runtime_env: {env_vars: {MALLOC_ARENA_MAX: "1"}}
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
          target_ongoing_requests: 8
          upscale_delay_s: 5
          downscale_delay_s: 300
