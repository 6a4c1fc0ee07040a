# argo submit -n argocd sync.yaml -p application=shop
# It uses the service account from deploy/job, which also needs the Role that Argo Workflows' executor asks for,
# and the Secret argocd-ci with an Argo CD token.
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata:
  generateName: sync-
spec:
  serviceAccountName: argotether
  entrypoint: sync
  arguments:
    parameters: [{name: application, value: shop}]
  templates:
    - name: sync
      container:
        # It has no Git checkout, so a commit that is pushed meanwhile ends the deploy as superseded (exit code 5).
        image: registry.example.com/argotether:0.1.0
        command: [/usr/local/bin/argotether]
        args: [deploy, --in-cluster, "{{workflow.parameters.application}}"]
        env:
          - name: ARGOCD_AUTH_TOKEN
            valueFrom: {secretKeyRef: {name: argocd-ci, key: token}}
