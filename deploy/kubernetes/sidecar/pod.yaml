apiVersion: v1
kind: Service
metadata:
  name: hookhold
spec:
  selector:
    app.kubernetes.io/name: app
  # The pod is not ready while the app is down, which is when the relay is needed.
  publishNotReadyAddresses: true
  ports:
    # A number, since older versions of Kubernetes do not look for a port's name in a sidecar.
    - { name: webhooks, port: 8080, targetPort: 8080 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: app
spec:
  serviceName: hookhold
  # Each pod would dedupe and order only what reached it. For more, use PostgreSQL.
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: app
  template:
    metadata:
      labels:
        app.kubernetes.io/name: app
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
            # Keeps the app up until the backlog is delivered. It leaves intake open, since it also
            # runs when the app alone is restarted, and the relay would then stay closed.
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
  # Not an emptyDir: a backlog there dies with its pod.
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
