# Three replicas of the support service, on a PostgreSQL that you have. This project's tests have not run it.
#
#   kubectl create secret generic support --from-file=url=FILE_WITH_THE_URL
#   kubectl apply -f kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: support
spec:
  replicas: 3
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app: support }
  template:
    metadata:
      labels: { app: support }
    spec:
      terminationGracePeriodSeconds: 45 # The service lets running tools finish for 30 s.
      containers:
        - name: support
          image: support:latest # Built from the Dockerfile here.
          env:
            - name: AGENTGPU_CLUSTER
              valueFrom: { secretKeyRef: { name: support, key: url } }
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
            - name: AGENTGPU_ADVERTISE
              value: "[$(POD_IP)]:7447"
          ports:
            - { name: http, containerPort: 8000 }
            - { name: peers, containerPort: 7447 }
          readinessProbe:
            httpGet: { path: /, port: http }
---
apiVersion: v1
kind: Service
metadata:
  name: support
spec:
  selector: { app: support }
  ports:
    - { port: 80, targetPort: http }
---
# Only the replicas reach each other's daemons.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: support
spec:
  podSelector:
    matchLabels: { app: support }
  ingress:
    - ports: [{ port: http }]
    - ports: [{ port: peers }]
      from:
        - podSelector:
            matchLabels: { app: support }
