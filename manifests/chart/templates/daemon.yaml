{{- /* manifests/daemon.yaml gives the reasons for these choices. */ -}}
apiVersion: v1
kind: Service
metadata:
  name: plimsoll
  namespace: {{ quote .Release.Namespace }}
  labels:
    app.kubernetes.io/name: plimsoll
spec:
  selector:
    app.kubernetes.io/name: plimsoll
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: plimsoll
value: 1000000000
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: plimsoll
  namespace: {{ quote .Release.Namespace }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: plimsoll
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: plimsoll
  namespace: {{ quote .Release.Namespace }}
  labels:
    app.kubernetes.io/name: plimsoll
spec:
  replicas: {{ .Values.replicas }}
  minReadySeconds: 5
  strategy:
    {{- /* On the host's network, a further pod may find no node whose ports are free. */}}
    rollingUpdate: {maxSurge: 1, maxUnavailable: {{ ternary 1 0 .Values.hostNetwork }}}
  selector:
    matchLabels:
      app.kubernetes.io/name: plimsoll
  template:
    metadata:
      labels:
        {{- merge (dict "app.kubernetes.io/name" "plimsoll") .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict) .Values.podAnnotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString .Values.httpPort)) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: plimsoll
      priorityClassName: plimsoll
      terminationGracePeriodSeconds: 60
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector: {matchLabels: {app.kubernetes.io/name: plimsoll}}
                matchLabelKeys: [pod-template-hash]
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app.kubernetes.io/name: plimsoll}}
          matchLabelKeys: [pod-template-hash]
      {{- range $key, $value := pick .Values "nodeSelector" "tolerations" "imagePullSecrets" }}
      {{- with $value }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- if .Values.hostNetwork }}
      {{- if eq (int .Values.webhookPort) 10250 }}
      {{- fail "on the host's network the kubelet has port 10250; set webhookPort to another port" }}
      {{- end }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: plimsoll
          {{- with .Values.image }}
          image: {{ ternary (printf "%s:%s" .repository (.tag | default $.Chart.AppVersion)) (printf "%s@%s" .repository .digest) (empty .digest) | quote }}
          {{- end }}
          args: [run, --log-format=json]
          env:
            - name: PLIMSOLL_NAMESPACE
              valueFrom:
                fieldRef:
                  apiVersion: v1
                  fieldPath: metadata.namespace
            - name: PLIMSOLL_POD_IP
              valueFrom:
                fieldRef:
                  apiVersion: v1
                  fieldPath: status.podIP
            - name: PLIMSOLL_WEBHOOK_LISTEN
              value: ":{{ .Values.webhookPort }}"
            {{- if ne (int .Values.httpPort) 8080 }}
            - {name: PLIMSOLL_HTTP_LISTEN, value: ":{{ .Values.httpPort }}"}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: webhook, containerPort: {{ .Values.webhookPort }}}
            - {name: http, containerPort: {{ .Values.httpPort }}}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: credentials, mountPath: /etc/plimsoll/credentials, readOnly: true}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
      volumes:
        - name: credentials
          secret: {secretName: {{ quote .Values.credentialsSecret }}, optional: true}
