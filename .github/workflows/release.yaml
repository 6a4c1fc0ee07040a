name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  build:
    strategy:
      matrix:
        include:
          - {system: ubuntu-latest, target: x86_64-unknown-linux-musl}
          - {system: ubuntu-24.04-arm, target: aarch64-unknown-linux-musl}
          - {system: macos-latest, target: aarch64-apple-darwin}
          - {system: macos-latest, target: x86_64-apple-darwin}
          - {system: windows-latest, target: x86_64-pc-windows-msvc, suffix: .exe}
    runs-on: ${{ matrix.system }}
    defaults:
      run: {shell: bash}
    env:
      TARGET: ${{ matrix.target }}
      SUFFIX: ${{ matrix.suffix }}
    steps:
      - uses: actions/checkout@v4
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y musl-tools
      - run: |
          rustup target add "$TARGET"
          cargo build --release --locked --target "$TARGET"
          cp "target/$TARGET/release/argotether$SUFFIX" .
          tar -czf "argotether-$TARGET.tar.gz" "argotether$SUFFIX" LICENSE README.md
      - uses: actions/upload-artifact@v4
        with: {name: "${{ matrix.target }}", path: "*.tar.gz"}
  publish:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with: {merge-multiple: true}
      - env:
          GH_TOKEN: ${{ github.token }}
        run: |
          sha256sum ./*.tar.gz > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --generate-notes ./*.tar.gz SHA256SUMS
