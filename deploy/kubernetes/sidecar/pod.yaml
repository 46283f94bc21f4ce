apiVersion: v1
kind: Service
metadata:
  name: hookhold
spec:
  selector:
    app.kubernetes.io/name: app
    # This leaves out any pod of the app that has no relay.
    hookhold: sidecar
  # The pod is not ready while the app is down, but the relay must still receive webhooks then.
  publishNotReadyAddresses: true
  ports:
    # targetPort is a number because older versions of Kubernetes do not resolve a sidecar's named ports.
    - { name: webhooks, port: 8080, targetPort: 8080 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: app
spec:
  serviceName: hookhold
  # Keep one replica, because each pod would deduplicate and order only the events that it received.
  # To run more replicas, use PostgreSQL.
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: app
  template:
    metadata:
      labels:
        app.kubernetes.io/name: app
        hookhold: sidecar
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8081"
    spec:
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: hookhold
          image: hookhold
          # This makes it a sidecar: it starts before the app, and stops after it.
          restartPolicy: Always
          envFrom:
            - secretRef: { name: hookhold }
          ports:
            - { name: webhooks, containerPort: 8080 }
            - { name: admin, containerPort: 8081 }
          startupProbe:
            httpGet: { path: /healthz, port: admin }
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 2
          resources:
            requests: { cpu: 100m, memory: 128Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/hookhold, readOnly: true }
            - { name: data, mountPath: /data }
      containers:
        - name: app
          image: app
          envFrom:
            - secretRef: { name: hookhold }
          lifecycle:
            # Keeps the app running until the backlog is delivered. It does not set stop_ingest, because the
            # hook also runs when only the app restarts, and the relay would then keep refusing events.
            preStop:
              exec:
                command:
                  - python3
                  - -c
                  - |
                    import os, urllib.request as http
                    http.urlopen(http.Request(
                        "http://127.0.0.1:8081/api/v1/drain",
                        b'{"timeout_seconds": 60}',
                        {"content-type": "application/json",
                         "authorization": "Bearer " + os.environ["HOOKHOLD_ADMIN_TOKEN"]}))
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      volumes:
        - name: config
          configMap: { name: hookhold }
  # Do not use an emptyDir: its undelivered events are lost when the pod is deleted.
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
