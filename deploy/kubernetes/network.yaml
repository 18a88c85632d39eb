# These do nothing unless the cluster's network plugin enforces them. The addresses are placeholders (RFC 5737).
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: deny-all
  namespace: icelock
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: clients
  namespace: icelock
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: icelock, app.kubernetes.io/component: worker}
  policyTypes: [Ingress]
  ingress:
    - from:
        - ipBlock: {cidr: 198.51.100.0/24}  # people's workstations
      ports: [{protocol: TCP, port: 8470}]
    # This port asks for no credentials.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
          podSelector:
            matchLabels: {app.kubernetes.io/name: prometheus}
      ports: [{protocol: TCP, port: 9470}]
---
# One rule for each endpoint that `icelock doctor` prints: add a REST catalog, Trino, syslog or an identity provider here.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: servers
  namespace: icelock
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: icelock}
  policyTypes: [Egress]
  egress:
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
          podSelector:
            matchLabels: {k8s-app: kube-dns}
      ports: [{protocol: UDP, port: 53}, {protocol: TCP, port: 53}]
    - to:
        - ipBlock: {cidr: 192.0.2.10/32}  # PostgreSQL
      ports: [{protocol: TCP, port: 5432}]
    - to:
        - ipBlock: {cidr: 192.0.2.20/32}  # S3
      ports: [{protocol: TCP, port: 9000}]
