# Copy to .github/workflows, and put argotether's repository in place of OWNER/REPO.
# The runner needs argocd, git and curl on its PATH, and a way to the cluster.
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
      - uses: OWNER/REPO@v0.1.0
      - name: Write the kubeconfig
        env:
          KUBECONFIG_TEXT: ${{ secrets.KUBECONFIG }}
        run: (umask 077; printf '%s\n' "$KUBECONFIG_TEXT" > "$RUNNER_TEMP/kubeconfig")
      - run: argotether deploy shop --revision "$GITHUB_SHA" --core --queue-lease --kubeconfig "$RUNNER_TEMP/kubeconfig"
