# A long-running cluster for `automed submit`. Needs KubeRay 1.6 or later.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: automed
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token  # KubeRay creates the Secret
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 120
  headGroupSpec:
    serviceType: ClusterIP  # reach the dashboard with `kubectl port-forward`
    rayStartParams:
      num-cpus: "0"
      disable-usage-stats: "true"
    template:
      spec:
        serviceAccountName: automed  # see service-account.yaml
        restartPolicy: Never
        containers:
          - name: head
            image: YOUR_REGISTRY/automed:0.1.0
            env:  # the maximum size of the worker group below
              - {name: AUTOMED_NODES, value: "nodes=8,cpus=4,gpus=1"}
            resources:
              requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 100Gi}
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams:
        disable-usage-stats: "true"
      template:
        spec:
          restartPolicy: Never
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: YOUR_REGISTRY/automed:0.1.0
              resources:
                requests: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1", ephemeral-storage: 50Gi}
                limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
