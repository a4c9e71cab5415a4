{% raw %}
# Compiles every kernel and validates it on the emulator. It needs no GPU; on a runner with one, it times them too.
name: kernels
on: [push, pull_request]
permissions:
  contents: read
jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/kgen
          key: kgen-${{ github.sha }}
          restore-keys: kgen-
      - run: pip install -r requirements.txt
      - run: kgen build specs --json results.json
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results
          path: results.json
{% endraw %}
