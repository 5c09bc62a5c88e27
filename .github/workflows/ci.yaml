name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          # A test reads the history of the released surface.
          fetch-depth: 0
      - name: Install Rust
        run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt && rustup default 1.95
      # As root, for the tests that need loop devices, namespaces or chroot.
      # The runner's conda installs etcd, Kubernetes, helm and the other programs.
      - name: Lint and test
        run: sudo env "PATH=$PATH:$CONDA/condabin" "RUSTUP_HOME=$HOME/.rustup" .ci/run
