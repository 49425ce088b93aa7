# Runs the job of rayjob.yaml every night. For KubeRay 1.6 or later, whose operator needs the alpha feature gate
# RayCronJob=true. Set the image, and give the service account access to the job's bucket. Then:
#   kubectl create configmap webly-job --from-file=job.yaml
#   kubectl apply -f cluster/raycronjob.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: webly  # KubeRay gives it the autoscaler's rights, and does not create it
  annotations: {}  # such as eks.amazonaws.com/role-arn, or iam.gke.io/gcp-service-account
---
apiVersion: ray.io/v1
kind: RayCronJob
metadata:
  name: webly-nightly
spec:
  schedule: "0 2 * * *"  # in the operator's time zone
  jobTemplate:
    entrypoint: webly run /job/job.yaml
    # KubeRay starts a run even if the last one is active, and the output's lease then refuses it. This deadline ends a
    # run before the next is due, and the next resumes its work. Keep it below the schedule's interval.
    activeDeadlineSeconds: 82800
    backoffLimit: 0  # a second attempt would skip the failed videos, and so hide an exceeded max_failure_rate
    shutdownAfterJobFinishes: true
    ttlSecondsAfterFinished: 0  # the log is in the output, and a run that passes its deadline must not linger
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
