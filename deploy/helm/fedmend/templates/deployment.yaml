apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "fedmend.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  # Only the leader is ever ready, so a rolling update would never end, nor meet any deadline.
  strategy:
    type: Recreate
  progressDeadlineSeconds: 2147483647
  selector:
    matchLabels: {{- include "fedmend.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "fedmend.labels" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "fedmend.labels" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      {{- if .Values.state.setOwner }}
      initContainers:
        - name: set-owner
          image: {{ .Values.image | quote }}
          command: [install, --directory, --owner=10001, --group=10001, --mode=700, /state/fedmend]
          resources: {{ toJson .Values.resources }}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [CHOWN, DAC_OVERRIDE, FOWNER]
          volumeMounts:
            - name: state
              mountPath: /state
      {{- end }}
      containers:
        - name: coordinator
          image: {{ .Values.image | quote }}
          command: [fedmend, serve]
          args:
            - --standby
            - --log-json
            - --listen=0.0.0.0:7700
            - --dashboard=0.0.0.0:7780
            - --address={{ .Values.host }}:{{ .Values.service.port }}
            {{- if .Values.tls.secret }}
            - --tls-cert=/tls/secret/tls.crt
            - --tls-key=/tls/secret/tls.key
            {{- end }}
            {{- if .Values.tls.authoritySecret }}
            - --tls-ca=/tls/authoritySecret/ca.crt
            {{- end }}
            {{- if .Values.tls.clientAuthoritySecret }}
            - --client-ca=/tls/clientAuthoritySecret/ca.crt
            {{- end }}
          env:
            - name: FEDMEND_STATE_DIR
              value: /state/fedmend
            - name: FEDMEND_DATABASE
              valueFrom:
                secretKeyRef:
                  name: {{ .Values.database.secret | quote }}
                  key: url
          ports:
            - name: grpc
              containerPort: 7700
            - name: dashboard
              containerPort: 7780
          # A standby listens on nothing, so this is what points the Service at the leader.
          readinessProbe:
            periodSeconds: 1
            timeoutSeconds: 3
            {{- if .Values.tls.clientAuthoritySecret }}
            tcpSocket:
              port: grpc
            {{- else }}
            httpGet:
              scheme: HTTPS
              port: dashboard
              path: /healthz
            {{- end }}
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: state
              mountPath: /state
            - name: scratch
              mountPath: /tmp
            {{- range $use, $secret := .Values.tls }}
            {{- if $secret }}
            - name: {{ kebabcase $use }}
              mountPath: /tls/{{ $use }}
              readOnly: true
            {{- end }}
            {{- end }}
      volumes:
        - name: state
          persistentVolumeClaim:
            claimName: {{ .Values.state.existingClaim | default .Release.Name | quote }}
        - name: scratch
          emptyDir: {}
        {{- range $use, $secret := .Values.tls }}
        {{- if $secret }}
        - name: {{ kebabcase $use }}
          secret:
            secretName: {{ $secret | quote }}
        {{- end }}
        {{- end }}
