# The paper's pretraining on a dedicated cluster. A retry resumes from the last checkpoint.
# First set the image, and create the ConfigMap, Secret and ServiceAccount in docs/deployment.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: stedit-pretrain
spec:
  entrypoint: >-
    stedit pretrain --recipe paper --dataset anyword --name paper-pretrain train.wait_minutes=30
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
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
