# Litestream reads AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY from the environment too.
dbs:
  - path: ${HOOKHOLD_DATABASE}
    replica:
      url: ${LITESTREAM_URL}

# An erased event stays in the replica for up to the sum of these.
snapshot:
  interval: 24h
  retention: 24h
