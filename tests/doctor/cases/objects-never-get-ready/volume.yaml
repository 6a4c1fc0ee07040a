apiVersion: v1
kind: PersistentVolume
metadata: {name: wharf}
spec: {storageClassName: granite, accessModes: [ReadWriteOnce], capacity: {storage: 1Gi}, hostPath: {path: /nowhere}}
