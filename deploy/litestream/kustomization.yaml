# Adds Litestream to the sidecar layout or the standalone one, which lists this directory under `components`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: litestream
    files: [litestream.yml]
patches:
  - path: pod.yaml
    target: { kind: StatefulSet }
