# A long-running cluster for `ray job submit`: CPU nodes for data, and 8 GPUs of 80 GB for training.
# First set the image, and create the ConfigMap, Secret and ServiceAccount in docs/deployment.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  # Not `stedit`: KubeRay stores the cluster's token in a Secret of this name, and does not add it
  # to one that exists.
  name: stedit-cluster
spec:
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
  workerGroupSpecs:
    - groupName: data
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          serviceAccountName: stedit
          containers:
            - name: data
              image: *image
              envFrom: *settings
              resources:
                limits: {cpu: "16", memory: 48Gi}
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
                limits: {cpu: "48", memory: 400Gi, ephemeral-storage: 250Gi, nvidia.com/gpu: "8"}
