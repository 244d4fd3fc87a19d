# The rows are defined in ci/matrix.py.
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

  row:
    name: ${{ matrix.row }}
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.jobs) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      # A self-hosted runner keeps its own Python, which has the vendor's torch.
      - if: ${{ !matrix.hardware }}
        uses: actions/setup-python@v6
        with:
          # The last is the default. The first is for the oldest-versions row.
          python-version: |
            3.10
            3.11
          cache: pip
      - env:
          ROW: ${{ matrix.row }}
        run: make test ROWS="$ROW"
