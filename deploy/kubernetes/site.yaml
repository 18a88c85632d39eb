apiVersion: v1
kind: Namespace
metadata:
  name: icelock
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
# The site's folder: the configuration, the site key, the inbox, the destinations and what is set aside.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: site
  namespace: icelock
spec:
  accessModes: [ReadWriteMany]
  # Yours. The user 10470 must be able to write there, and the diodes to reach inbox/ and outbox/ but nothing else.
  storageClassName: shared
  resources:
    requests:
      storage: 100Gi
