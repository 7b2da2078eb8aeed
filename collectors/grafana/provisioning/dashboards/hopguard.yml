apiVersion: 1
providers:
  - name: hopguard
    type: file
    options:
      path: /etc/hopguard
