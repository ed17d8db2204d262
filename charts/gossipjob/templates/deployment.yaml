apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "gossipjob.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gossipjob.labels" . | nindent 4 }}
spec:
  # Training goes on without the operator, so one is enough. Two may overlap in an upgrade: each acts only
  # after a status write that fails if the other got there first.
  replicas: 1
  selector:
    matchLabels: {{- include "gossipjob.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "gossipjob.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      serviceAccountName: {{ include "gossipjob.name" . }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      affinity: {{- toYaml .Values.affinity | nindent 8 }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      containers:
        - name: operator
          {{- /* Helm reads `tag: 20300101` as a float, which only toJson prints without an exponent. */}}
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion | toJson | trimAll `"` }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --health-host=$(POD_IP)
            - --poll-seconds={{ .Values.pollSeconds }}
            {{- range .Values.watchNamespaces }}
            - --namespace={{ . }}
            {{- end }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: health, containerPort: 8080}
            - {name: metrics, containerPort: 9400}
          # It answers once it has listed its jobs, and exits if it loses a watch for good.
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 600
          readinessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
