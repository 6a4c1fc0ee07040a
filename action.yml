name: Set up argotether
description: Puts a release of argotether on the runner's PATH, after checking its SHA-256.
inputs:
  version:
    description: A release such as 1.2.3, or latest. The default is the release that matches the action's own ref.
    required: false
  repository:
    description: The web address of the repository that has the releases. The default is the action's own repository.
    required: false
runs:
  using: composite
  steps:
    - shell: bash
      # A composite action's own ref and repository are right under env, but not in the text of run.
      env:
        ACTION_PATH: ${{ github.action_path }}
        ACTION_REF: ${{ github.action_ref }}
        ACTION_REPOSITORY: ${{ github.action_repository }}
        SERVER_URL: ${{ github.server_url }}
        REPOSITORY: ${{ inputs.repository }}
        VERSION: ${{ inputs.version }}
      run: |
        cd "$ACTION_PATH"
        if [ -z "$REPOSITORY" ]; then
          if [ -z "$ACTION_REPOSITORY" ]; then
            echo "::error::An action used by its path does not know its repository. Set the input 'repository'."
            exit 1
          fi
          REPOSITORY=$SERVER_URL/$ACTION_REPOSITORY
        fi
        if [ -z "$VERSION" ]; then
          if [[ $ACTION_REF =~ ^v[0-9]+\.[0-9]+\.[0-9]+(-.+)?$ ]]; then
            VERSION=$ACTION_REF
          else
            VERSION=$(bash packaging/version)
          fi
        fi
        folder=$RUNNER_TEMP/argotether-bin
        # Later steps have the folder on their PATH, so the script must not warn that it is missing.
        mkdir -p "$folder"
        PATH=$(cd "$folder" && pwd):$PATH
        sh install.sh "$REPOSITORY" --version "$VERSION" --dir "$folder"
        printf '%s\n' "$folder" >> "$GITHUB_PATH"
