# Set two CI/CD variables: KUBECONFIG, of type File, and ARGOCD_AUTH_TOKEN, masked.
deploy:
  stage: deploy
  # Any image with a shell, argotether and git.
  image: $CI_REGISTRY_IMAGE/deploy-tools:latest
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  # No resource_group is needed: parallel pipelines take turns.
  script:
    - argotether deploy shop --revision "$CI_COMMIT_SHA" --queue-lease --kubeconfig "$KUBECONFIG"
  # Another revision has superseded this one, and its own pipeline speaks for it.
  allow_failure:
    exit_codes: [5]
