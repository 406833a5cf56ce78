# A StatefulSet for a daemon that embeds rdmamsgr, with rdma-echo standing in for it.
# Untried: no cluster has run this. docs/deploy.md explains each RDMA setting.
apiVersion: v1
kind: Service
metadata:
  name: rdma-echo
spec:
  clusterIP: None # RDMA cannot pass through a service's virtual address
  selector: {app: rdma-echo}
  ports:
    - {name: messages, port: 7400}
    - {name: metrics, port: 9400}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: rdma-echo
spec:
  serviceName: rdma-echo
  replicas: 3
  selector:
    matchLabels: {app: rdma-echo}
  template:
    metadata:
      labels: {app: rdma-echo}
    spec:
      hostNetwork: true # the address that peers dial must belong to the RDMA device
      dnsPolicy: ClusterFirstWithHostNet
      enableServiceLinks: false
      containers:
        - name: rdma-echo
          image: example.com/rdma-echo:latest # yours, with glibc, libibverbs1 and ibverbs-providers
          command: [rdma-echo, serve, --listen, ":7400", --metrics, ":9400"]
          env:
            - {name: RDMAMSGR_TLS_CERT, value: /tls/tls.crt}
            - {name: RDMAMSGR_TLS_KEY, value: /tls/tls.key}
            - {name: RDMAMSGR_TLS_CA, value: /tls/ca.crt}
          ports:
            - {name: messages, containerPort: 7400}
            - {name: metrics, containerPort: 9400}
          readinessProbe:
            httpGet: {path: /metrics, port: metrics}
          resources:
            limits:
              memory: 1Gi
              rdma/hca_shared_devices_a: 1 # as named in your RDMA device plugin's settings
          securityContext:
            capabilities:
              add: [IPC_LOCK] # lifts memlock, for root only
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: rdma-echo-tls}
