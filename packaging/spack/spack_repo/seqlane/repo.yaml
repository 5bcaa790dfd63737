repo:
  namespace: seqlane
  api: v2.0
