# One job, on a cluster that shuts down when the job ends. Needs KubeRay 1.6 or later, and
#   kubectl create configmap automed-job --from-file=job.yaml=YOUR_JOB.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: automed-job
spec:
  entrypoint: automed jobs run /etc/automed/job.yaml --name my-run --address auto
  backoffLimit: 2  # each retry resumes the run of that name
  shutdownAfterJobFinishes: true
  rayClusterSpec:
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
              volumeMounts:
                - {name: job, mountPath: /etc/automed, readOnly: true}
          volumes:
            - name: job
              configMap: {name: automed-job}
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
