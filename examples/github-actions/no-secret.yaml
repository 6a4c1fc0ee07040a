# Copy to .github/workflows. Argo CD trusts the token that GitHub issues to the job, so no secret is stored.
# docs/login.md says what argocd-cm needs for that. Put argotether's repository in place of OWNER/REPO.
name: Deploy without a secret
on:
  push:
    branches: [main]
permissions:
  contents: read
  id-token: write
jobs:
  deploy:
    runs-on: self-hosted
    env:
      ARGOTETHER_SERVER: ${{ vars.ARGOCD_URL }}
      ARGOTETHER_TOKEN_COMMAND: >-
        curl -fsS -H "Authorization: Bearer $ACTIONS_ID_TOKEN_REQUEST_TOKEN" "$ACTIONS_ID_TOKEN_REQUEST_URL&audience=argo-cd" | jq -er .value
    steps:
      - uses: actions/checkout@v4
      - uses: OWNER/REPO@v0.1.0
      - run: argotether deploy shop --revision "$GITHUB_SHA"
