apiVersion: apps/v1
kind: Deployment
metadata:
  name: controller
spec:
  selector:
    matchLabels: {app: controller}
  template:
    metadata:
      labels: {app: controller}
    spec:
      serviceAccountName: controller
      securityContext: {runAsNonRoot: true, runAsUser: 1000}
      containers:
        {{- include "csi-attacher-lib.container" .Values.attacher | nindent 8 }}
      volumes:
        - {name: sockets, emptyDir: {}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: controller
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ quote .Release.Name }}
rules:
  {{- include "csi-attacher-lib.clusterRules" .Values.rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ quote .Release.Name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote .Release.Name }}}
subjects:
  - {kind: ServiceAccount, name: controller, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: controller
rules:
  {{- include "csi-attacher-lib.leaseRules" (dict "driverName" .Values.driverName) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: controller}
subjects:
  - {kind: ServiceAccount, name: controller, namespace: {{ quote .Release.Namespace }}}
