apiVersion: v1
kind: Service
metadata:
  {{- include "recall-monitor.getMetadata" (list . dict) | nindent 2 }}
spec:
  selector:
    {{- include "recall-monitor.getSelectorLabels" . | nindent 4 }}
  ports:
    - {name: web, port: 9788, targetPort: web}
