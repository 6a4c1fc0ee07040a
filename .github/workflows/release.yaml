name: Release
on:
  push:
    tags: ["v*"]
permissions: {}
defaults:
  run: {shell: bash}
env:
  RUSTUP_TOOLCHAIN: 1.95.0
jobs:
  names:
    runs-on: ubuntu-latest
    permissions:
      contents: read
    outputs:
      version: ${{ steps.names.outputs.version }}
      image: ${{ steps.names.outputs.image }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - id: names
        name: Check the tag against Cargo.toml
        run: |
          version=$(packaging/version "$GITHUB_REF_NAME")
          printf '%s\n' "version=$version" "image=ghcr.io/${GITHUB_REPOSITORY,,}" >> "$GITHUB_OUTPUT"

  build:
    needs: names
    strategy:
      matrix:
        include:
          - {system: ubuntu-latest, target: x86_64-unknown-linux-musl}
          - {system: ubuntu-24.04-arm, target: aarch64-unknown-linux-musl}
          - {system: macos-latest, target: aarch64-apple-darwin}
          - {system: macos-latest, target: x86_64-apple-darwin}
          - {system: windows-latest, target: x86_64-pc-windows-msvc, suffix: .exe}
    runs-on: ${{ matrix.system }}
    permissions:
      contents: read
    env:
      TARGET: ${{ matrix.target }}
      BINARY: target/${{ matrix.target }}/release/argotether${{ matrix.suffix }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y musl-tools
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update --target "$TARGET"
      - run: cargo build --release --locked --target "$TARGET"
      - run: packaging/archive "$BINARY" "$TARGET" dist
      - if: runner.os == 'Linux'
        env:
          MAINTAINER: ${{ vars.DEB_MAINTAINER || github.repository_owner }}
        run: packaging/deb "$BINARY" "$MAINTAINER" "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" dist
      - uses: actions/upload-artifact@v4
        with: {name: "${{ matrix.target }}", path: dist/*, if-no-files-found: error}

  # Each architecture is built on a runner of its own kind, since Rust compiles slowly under emulation.
  build-image:
    needs: names
    strategy:
      matrix:
        include:
          - {system: ubuntu-latest, architecture: amd64}
          - {system: ubuntu-24.04-arm, architecture: arm64}
    runs-on: ${{ matrix.system }}
    permissions:
      contents: read
      packages: write
    env:
      IMAGE: ${{ needs.names.outputs.image }}
      VERSION: ${{ needs.names.outputs.version }}
      ARCHITECTURE: ${{ matrix.architecture }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: Build both targets, and try them
        run: |
          build() {
            docker build --target "$1" --tag "$2" \
              --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
              --label "org.opencontainers.image.revision=$GITHUB_SHA" \
              --label "org.opencontainers.image.version=$VERSION" .
            [ "$(docker run --rm "$2" --version)" = "argotether $VERSION" ]
          }
          build plain "$IMAGE:$VERSION-$ARCHITECTURE"
          build core "$IMAGE:$VERSION-core-$ARCHITECTURE"
          docker run --rm --entrypoint argocd "$IMAGE:$VERSION-core-$ARCHITECTURE" version --client
      - name: Push them
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login "${IMAGE%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          docker push "$IMAGE:$VERSION-$ARCHITECTURE"
          docker push "$IMAGE:$VERSION-core-$ARCHITECTURE"

  # This waits for the binaries too, so that a release which does not build leaves no image under its version.
  publish-image:
    needs: [names, build, build-image]
    strategy:
      matrix:
        suffix: ["", -core]
    runs-on: ubuntu-latest
    permissions:
      attestations: write
      id-token: write
      packages: write
    env:
      IMAGE: ${{ needs.names.outputs.image }}
      TAG: ${{ needs.names.outputs.version }}${{ matrix.suffix }}
    steps:
      - id: join
        name: Join the architectures under one tag
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login "${IMAGE%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          docker buildx imagetools create --tag "$IMAGE:$TAG" "$IMAGE:$TAG-amd64" "$IMAGE:$TAG-arm64"
          digest=$(docker buildx imagetools inspect "$IMAGE:$TAG" --format '{{json .Manifest}}' | jq -er .digest)
          echo "digest=$digest" >> "$GITHUB_OUTPUT"
      - uses: actions/attest@v4
        with:
          subject-name: ${{ env.IMAGE }}
          subject-digest: ${{ steps.join.outputs.digest }}
          push-to-registry: true
          # A storage record needs a further permission, and a repository that an organization owns.
          create-storage-record: false

  publish:
    needs: [build, publish-image]
    runs-on: ubuntu-latest
    permissions:
      attestations: write
      contents: write
      id-token: write
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/download-artifact@v4
        with: {path: dist, merge-multiple: true}
      - run: packaging/checksums dist
      - uses: actions/attest@v4
        with: {subject-path: dist/*}
      - env:
          GH_TOKEN: ${{ github.token }}
          # A tag such as v1.0.0-rc.1 must not become what install.sh takes for the latest release.
          IS_PRERELEASE: ${{ contains(github.ref_name, '-') }}
        run: |
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes \
            --prerelease="$IS_PRERELEASE" dist/*

  install:
    needs: [names, publish]
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.system }}
    permissions:
      contents: read
    steps:
      # An action used by its path comes from the checkout, where Windows would give its scripts CRLF.
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: ./
        with:
          repository: ${{ github.server_url }}/${{ github.repository }}
      - env:
          VERSION: ${{ needs.names.outputs.version }}
        run: test "$(argotether --version)" = "argotether $VERSION"
