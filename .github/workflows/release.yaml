# Pushing a tag such as v0.1.0 publishes the image for amd64 and arm64, the chart, and the CLI.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  names:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.names.outputs.version }}
      registry: ${{ steps.names.outputs.registry }}
    steps:
      - uses: actions/checkout@v5
      - id: names
        run: |
          version=${GITHUB_REF_NAME#v}
          if ! grep -qxF "version = \"$version\"" Cargo.toml; then
            echo "Cargo.toml does not have the tag's version, $version" >&2
            exit 1
          fi
          echo "version=$version" >> "$GITHUB_OUTPUT"
          echo "registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >> "$GITHUB_OUTPUT"

  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - run: rustup default 1.95
      - run: cargo test --locked

  image:
    needs: [names, test]
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, arch: amd64}
          - {runner: ubuntu-24.04-arm, arch: arm64}
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    env:
      IMAGE: ${{ needs.names.outputs.registry }}/plimsoll:${{ needs.names.outputs.version }}-${{ matrix.arch }}
      TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v5
      - run: docker build --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" --tag "$IMAGE" .
      - run: docker run --rm "$IMAGE" --version
      - run: docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
      - run: docker push "$IMAGE"

  cli:
    needs: [names, test]
    strategy:
      matrix:
        include:
          # An older Ubuntu gives a binary that needs an older C library.
          - {runner: ubuntu-22.04, platform: linux-amd64}
          - {runner: ubuntu-22.04-arm, platform: linux-arm64}
          - {runner: macos-15, platform: darwin-arm64}
    runs-on: ${{ matrix.runner }}
    env:
      ARCHIVE: plimsoll-${{ needs.names.outputs.version }}-${{ matrix.platform }}.tar.gz
    steps:
      - uses: actions/checkout@v5
      - run: rustup default 1.95
      - run: cargo build --release --locked
      - run: tar -czf "$ARCHIVE" LICENSE -C target/release plimsoll
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform }}
          path: ${{ env.ARCHIVE }}

  publish:
    needs: [names, image, cli]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      REGISTRY: ${{ needs.names.outputs.registry }}
      VERSION: ${{ needs.names.outputs.version }}
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - name: Join the two images
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          image=$REGISTRY/plimsoll:$VERSION
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
      - name: Publish the chart and the plain manifests, which both name that image
        run: |
          sed -i "s|repository: plimsoll$|repository: $REGISTRY/plimsoll|" manifests/chart/values.yaml
          sed -i "s|newName: plimsoll$|newName: $REGISTRY/plimsoll|" manifests/kustomization.yaml
          kubectl kustomize manifests > dist/plimsoll.yaml
          helm package manifests/chart --destination dist
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          helm push "dist/plimsoll-$VERSION.tgz" "oci://$REGISTRY/charts"
      - name: Create the release
        working-directory: dist
        run: |
          sha256sum plimsoll* > sha256sums.txt
          gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file ../CHANGELOG.md ./*
