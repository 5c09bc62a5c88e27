# After disk-driver.yaml, for kind or minikube. This controller makes loop devices, so it is privileged.
replicas: 1

pod:
  runAsUser: 0

driver:
  securityContext:
    privileged: true
    allowPrivilegeEscalation: true
  volumeMounts:
    - {name: dev, mountPath: /dev}
    - {name: state, mountPath: /var/lib/disk-driver}

volumes:
  - name: dev
    hostPath: {path: /dev, type: Directory}
  - name: state
    hostPath: {path: /var/lib/disk-driver, type: DirectoryOrCreate}
