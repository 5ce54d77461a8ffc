# Serves the store's best model over HTTP, on a GPU of 80 GB or more. The Secret needs STEDIT_TOKEN.
# A swap loads two FLUX models at once. A smaller GPU fits one, so changing the model needs a restart.
# FLUX.1-Fill-dev's licence restricts serving it, and models that were trained from it.
# First set the image, and create the ConfigMap, Secret and ServiceAccount in docs/deployment.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: stedit-editor
spec:
  serveConfigV2: |
    applications:
      - name: stedit
        import_path: stedit.serving.app:build
        args: {model: best}
        deployments:
          - name: editor
            autoscaling_config: {min_replicas: 1, max_replicas: 1, target_ongoing_requests: 8}
            ray_actor_options:  # This replaces all of the application's own options.
              num_cpus: 4
              num_gpus: 1
              runtime_env: {env_vars: {MALLOC_ARENA_MAX: "1"}}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          serviceAccountName: stedit
          containers:
            - name: head
              image: &image stedit:latest
              envFrom: &settings
                - configMapRef: {name: stedit}
                - secretRef: {name: stedit}
              resources:
                limits: {cpu: "4", memory: 24Gi}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: stedit
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: gpu
                image: *image
                envFrom: *settings
                resources:
                  limits: {cpu: "8", memory: 48Gi, ephemeral-storage: 60Gi, nvidia.com/gpu: "1"}
