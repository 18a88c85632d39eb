# The site needs `database`, `warehouse` and `vault` under [storage], and `tls` under [console].
# Apply this after `icelock init` has run in admin.yaml's pod: the mounts would otherwise create state/ as root.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: icelock
  namespace: icelock
spec:
  replicas: 3
  # Two versions must not share a site.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: icelock, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: icelock, app.kubernetes.io/component: worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10470
        runAsGroup: 10470
        fsGroup: 10470
        # The default would open the site key to the group at every start.
        fsGroupChangePolicy: OnRootMismatch
        # It must allow seccomp and the landlock_* calls. `icelock doctor` tells.
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: icelock, app.kubernetes.io/component: worker}
      containers:
        - name: icelock
          image: registry.example/icelock:0.1.0
          args: [serve, --listen, "0.0.0.0:8470", --monitor, "0.0.0.0:9470"]
          ports:
            - {name: console, containerPort: 8470}
            - {name: monitor, containerPort: 9470}
          # Starting finishes what a dead worker left, and compiles the rules.
          startupProbe:
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 20
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: monitor}
            periodSeconds: 10
            timeoutSeconds: 10
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi}  # well above `memory` under [inspection]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: site, mountPath: /srv/icelock}
            # Both or neither: a lock in the one says whether the other may be emptied.
            - {name: scratch, mountPath: /srv/icelock/state/scratch}
            - {name: locks, mountPath: /srv/icelock/state/locks}
            - {name: secrets, mountPath: /etc/icelock, readOnly: true}
      volumes:
        - name: site
          persistentVolumeClaim: {claimName: site}
        - name: scratch
          emptyDir: {sizeLimit: 50Gi}
        - name: locks
          emptyDir: {sizeLimit: 16Mi}
        - name: secrets
          secret: {secretName: icelock, defaultMode: 0440}
---
apiVersion: v1
kind: Service
metadata:
  name: console
  namespace: icelock
spec:
  type: LoadBalancer
  # Keeps each client's address, on which the affinity, the network policy and the count of failed sign-ins rely.
  externalTrafficPolicy: Local
  # A session lives in one worker. Affinity holds within a node, so the load balancer must keep each client on one too.
  sessionAffinity: ClientIP
  sessionAffinityConfig:
    clientIP: {timeoutSeconds: 28800}
  selector: {app.kubernetes.io/name: icelock, app.kubernetes.io/component: worker}
  ports:
    - {name: console, port: 8470, targetPort: console}
---
# Headless, so that Prometheus finds each worker, ready or not.
apiVersion: v1
kind: Service
metadata:
  name: monitor
  namespace: icelock
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: icelock, app.kubernetes.io/component: worker}
  ports:
    - {name: monitor, port: 9470, targetPort: monitor}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: icelock
  namespace: icelock
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: icelock, app.kubernetes.io/component: worker}
