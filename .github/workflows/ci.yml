name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        part: [checks, targets]
    env:
      KGEN_CACHE_DIR: ${{ github.workspace }}/.kgen-cache
      # Set this variable to an index of PyTorch's CPU builds. Without it, pip takes a CUDA build of several GB.
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with: {python-version: "3.11", cache: pip}
      # A saved cache cannot change, so each commit saves its own and starts from the latest.
      - uses: actions/cache@v4
        with:
          path: ${{ env.KGEN_CACHE_DIR }}
          key: kgen-${{ matrix.part }}-${{ github.sha }}
          restore-keys: kgen-${{ matrix.part }}-
      - run: .ci/run ${{ matrix.part }}
      - run: ./run cache --max-size 500

  build:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4, 5, 6, 7, 8]
    env:
      SHARD: ${{ matrix.shard }}
      KGEN_CACHE_DIR: ${{ github.workspace }}/.kgen-cache
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with: {python-version: "3.11", cache: pip}
      - uses: actions/cache@v4
        with:
          path: ${{ env.KGEN_CACHE_DIR }}
          key: kgen-${{ matrix.shard }}-${{ github.sha }}
          restore-keys: kgen-${{ matrix.shard }}-
      - run: ./run build specs --device cpu --shard "$SHARD/$SHARDS" --json "results/$SHARD.json"
        env:
          SHARDS: ${{ strategy.job-total }}
      - run: ./run cache --max-size 500
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: results-${{ matrix.shard }}
          path: results/
          overwrite: true

  report:
    needs: build
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with: {python-version: "3.11", cache: pip}
      - uses: actions/download-artifact@v5
        with: {pattern: results-*, merge-multiple: true, path: results}
      - run: ./run report results/*.json --html report/index.html --json report/results.json --junit report/junit.xml
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with: {name: report, path: report/, overwrite: true}
