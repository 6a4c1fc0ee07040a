# Copy to .github/workflows. The runner needs argotether, argocd and git on its PATH, and a way to the cluster.
name: Deploy
on:
  push:
    branches: [main]
permissions:
  contents: read
# No concurrency group is needed: parallel runs take turns, and jobs can share a host.
jobs:
  deploy:
    runs-on: self-hosted
    steps:
      # The checkout tells whether a later commit contains this one.
      - uses: actions/checkout@v4
      - name: Write the kubeconfig
        env:
          KUBECONFIG_TEXT: ${{ secrets.KUBECONFIG }}
        run: (umask 077; printf '%s\n' "$KUBECONFIG_TEXT" > "$RUNNER_TEMP/kubeconfig")
      - run: argotether deploy shop --revision "$GITHUB_SHA" --core --queue-lease --kubeconfig "$RUNNER_TEMP/kubeconfig"
