# For KubeRay 1.6 or later. Set the image, and give the service account access to the job's bucket. Then:
#   kubectl create configmap webly-job --from-file=job.yaml
#   kubectl apply -f cluster/rayjob.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: webly  # KubeRay gives it the autoscaler's rights, and does not create it
  annotations: {}  # such as eks.amazonaws.com/role-arn, or iam.gke.io/gcp-service-account
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: webly
spec:
  entrypoint: webly run /job/job.yaml
  backoffLimit: 2  # a new attempt goes on from what the last one committed
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
    headGroupSpec:
      serviceType: ClusterIP  # reach the dashboard with kubectl port-forward
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          serviceAccountName: webly
          containers:
            - name: head
              image: &image YOUR-REGISTRY/webly:0.3.0
              env:
                - {name: NVIDIA_VISIBLE_DEVICES, value: void}
              resources:
                requests: {cpu: "8", memory: 32Gi}
                limits: {cpu: "8", memory: 32Gi}
              volumeMounts:
                - {name: job, mountPath: /job}
          volumes:
            - name: job
              configMap: {name: webly-job}
    workerGroupSpecs:
      - groupName: decode
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: webly
            containers:
              - name: worker
                image: *image
                env:
                  - {name: NVIDIA_VISIBLE_DEVICES, value: void}
                resources:
                  requests: {cpu: "16", memory: 48Gi}
                  limits: {cpu: "16", memory: 48Gi}
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams:
          num-cpus: "0"  # its cores feed its card, and no demand for CPUs can start it
        template:
          spec:
            serviceAccountName: webly
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                resources:
                  requests: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
