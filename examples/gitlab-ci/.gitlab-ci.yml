# Set two CI/CD variables: KUBECONFIG, of type File, and ARGOCD_AUTH_TOKEN, masked.
deploy:
  stage: deploy
  # Any image with a shell, argotether and argocd.
  image: $CI_REGISTRY_IMAGE/deploy-tools:latest
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  # No resource_group is needed: parallel pipelines take turns.
  script:
    - argotether exec --queue-lease -- argocd app sync shop
    - argotether exec -- argocd app wait shop --health --timeout 300
