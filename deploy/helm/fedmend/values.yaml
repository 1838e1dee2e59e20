# Required. An image built from deploy/Dockerfile.
image: ""
imagePullSecrets: []

# Required. The name that sites dial. It goes into invitations and into the certificate.
host: ""

database:
  # Required. A Secret whose key `url` holds postgresql://USER:PASSWORD@HOST/NAME.
  secret: ""

# One leads, and the others stand by.
replicas: 2

state:
  # Every coordinator mounts this volume, so its class must allow ReadWriteMany.
  storageClass: ""
  size: 20Gi
  existingClaim: ""
  # Kubernetes does not apply fsGroup to most shared volumes, so an init container runs as root to
  # give user 10001 its directory. Disable it where root is refused, and set the owner yourself.
  setOwner: true

tls:
  # A kubernetes.io/tls Secret. Without one, the coordinator is its own authority.
  secret: ""
  # A Secret whose key `ca.crt` sites should trust, unless a public authority signed the above.
  authoritySecret: ""
  # A Secret whose key `ca.crt` must have signed each caller's client certificate.
  clientAuthoritySecret: ""

service:
  type: LoadBalancer
  port: 7700
  # Whether the Service also carries the dashboard and metrics, on port 7780.
  dashboard: true
  annotations: {}

resources:
  requests:
    cpu: "1"
    memory: 2Gi

nodeSelector: {}
tolerations: []
