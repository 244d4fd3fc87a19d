# The jobs are defined in ci/matrix.py.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  plan:
    runs-on: ubuntu-latest
    outputs:
      jobs: ${{ steps.plan.outputs.jobs }}
    steps:
      - uses: actions/checkout@v5
      - id: plan
        env:
          RUNNERS: ${{ vars.HARDWARE_RUNNERS }}
        run: >-
          python3 -m ci.github --event "$GITHUB_EVENT_NAME" --runners "$RUNNERS"
          --summary "$GITHUB_STEP_SUMMARY" >> "$GITHUB_OUTPUT"

  workflow:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: docker://rhysd/actionlint:1.7.12

  job:
    name: ${{ matrix.job }}${{ matrix.never_run && ' (never run before)' || '' }}
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.jobs) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    continue-on-error: ${{ matrix.never_run }}
    steps:
      # omnihal/ holds links to the other source folders.
      - if: runner.os == 'Windows'
        run: git config --global core.symlinks true
      - uses: actions/checkout@v5
      # A self-hosted runner keeps its own Python, which has the vendor's torch.
      - if: ${{ !matrix.hardware }}
        uses: actions/setup-python@v6
        with:
          # The last is the default. The first is for the `oldest` job.
          python-version: |
            3.10
            3.11
          cache: pip
      - if: ${{ !matrix.hardware && runner.os == 'Linux' }}
        run: sudo apt-get update && sudo apt-get install -y --no-install-recommends espeak-ng
      - if: runner.os != 'Windows'
        env:
          JOB: ${{ matrix.job }}
        run: make test ROWS="$JOB"
      # The Makefile needs a Unix virtual environment, and the tests read their data as UTF-8.
      - if: runner.os == 'Windows'
        shell: bash
        env:
          JOB: ${{ matrix.job }}
          PYTHONUTF8: "1"
        run: pip install --editable ".[test]" torch==2.13.0 && python -m ci "$JOB"
