# Copy to .github/workflows. The runner needs argotether and argocd on its PATH, and a way to the cluster.
name: Deploy
on:
  push:
    branches: [main]
permissions: {}
jobs:
  sync:
    runs-on: self-hosted
    steps:
      - name: Tether
        env:
          KUBECONFIG_TEXT: ${{ secrets.KUBECONFIG }}
        run: |
          (umask 077; printf '%s\n' "$KUBECONFIG_TEXT" > "$RUNNER_TEMP/kubeconfig")
          argotether run --detach --core --queue-lease --kubeconfig "$RUNNER_TEMP/kubeconfig"
          argotether env --format github >> "$GITHUB_ENV"
      - run: argocd app sync shop
      - run: argocd app wait shop --health --timeout 300
      - if: always()
        run: argotether stop || true
