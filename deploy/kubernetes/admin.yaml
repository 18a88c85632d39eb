# For commands that must run while no worker does: init, rotate-key and move. Delete it afterwards.
# Whoever can exec into a pod of this namespace is the site's administrator.
apiVersion: v1
kind: Pod
metadata:
  name: admin
  namespace: icelock
  labels: {app.kubernetes.io/name: icelock, app.kubernetes.io/component: admin}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 10470
    runAsGroup: 10470
    fsGroup: 10470
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: admin
      image: registry.example/icelock:0.1.0
      command: [sleep, 8h]
      env:
        - {name: ICELOCK_LOG_FORMAT, value: text}
      resources:
        requests: {cpu: 500m, memory: 1Gi}
        limits: {memory: 8Gi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: site, mountPath: /srv/icelock}
        - {name: secrets, mountPath: /etc/icelock, readOnly: true}
        - {name: tmp, mountPath: /tmp}
  volumes:
    - name: site
      persistentVolumeClaim: {claimName: site}
    - name: secrets
      secret: {secretName: icelock, defaultMode: 0440}
    - name: tmp
      emptyDir: {}
