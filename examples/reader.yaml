# A pod that mounts the claim of gpt.yaml for an hour, so that `kubectl cp` can fetch a job's output.
apiVersion: v1
kind: Pod
metadata:
  name: reader
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    seccompProfile: {type: RuntimeDefault}
  volumes:
    - {name: output, persistentVolumeClaim: {claimName: models}}
  containers:
    - name: reader
      image: gossipjob-worker:0.1.0
      command: [sleep, "3600"]
      volumeMounts:
        - {name: output, mountPath: /output, readOnly: true}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
