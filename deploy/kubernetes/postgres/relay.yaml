apiVersion: v1
kind: Service
metadata:
  name: hookhold
spec:
  # The label differs from that of the standalone layout, so that this Service never has two stores behind it.
  selector:
    app.kubernetes.io/name: hookhold-postgres
  ports:
    - { name: webhooks, port: 8080, targetPort: webhooks }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: hookhold
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: hookhold-postgres
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hookhold-postgres
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  selector:
    matchLabels:
      app.kubernetes.io/name: hookhold-postgres
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hookhold-postgres
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8081"
    spec:
      terminationGracePeriodSeconds: 50
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: hookhold-postgres
      containers:
        - name: hookhold
          image: hookhold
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
            - { name: scratch, mountPath: /tmp }
      volumes:
        - name: config
          configMap: { name: hookhold }
        # Only `hookhold backup` uses this volume. Events are stored in PostgreSQL.
        - name: scratch
          emptyDir: {}
