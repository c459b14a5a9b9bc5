# A binary wheel for each torch and Python that convscope supports. libtorch has no stable binary
# interface, so a wheel serves one exact build of torch: here, each release's latest default one.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    name: torch ${{ matrix.torch }}, Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    # As old a glibc as torch's own wheels allow, with a recent g++.
    container: quay.io/pypa/manylinux_2_28_x86_64
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.8", "2.9", "2.10", "2.11", "2.12", "2.13", "2.14", "2.15", "2.16"]
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
        exclude: # torch has no such wheels
          - { torch: "2.8", python: "3.14" }
          - { torch: "2.15", python: "3.10" }
          - { torch: "2.16", python: "3.10" }
    steps:
      - uses: actions/checkout@v4
      - name: Install torch
        run: |
          uv venv --seed --python "python${{ matrix.python }}" /opt/build
          uv pip install --python /opt/build "torch==${{ matrix.torch }}.*" -r pyproject.toml
      - name: Build
        run: make wheel VENV=/opt/build
      - name: Use it where there is no compiler
        run: .ci/without-compiler dist/*.whl /opt/build /opt/image
      - uses: actions/upload-artifact@v4
        with:
          name: torch${{ matrix.torch }}-python${{ matrix.python }}
          path: dist/*.whl
          if-no-files-found: error
