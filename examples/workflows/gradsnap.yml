# Check on every pull request that train.py computes the same under each pair of its options.
# Copy this to .github/workflows/, and replace YOUR-ORG, COMMIT and the two commands with your own.
name: gradsnap

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt "gradsnap @ git+https://github.com/YOUR-ORG/gradsnap@COMMIT"
      # On a GPU runner add --require-gpus 1, or a broken driver gives a pass on the CPU.
      - run: >-
          gradsnap check --reference 'python train.py --batch 16'
          --vary 'layout=1 train.py --batch 16' --vary 'layout=2 train.py --batch 8'
          --vary memory= --vary memory=--recompute
          --json reports/snap.json --html reports/snap.html
          -- torchrun --standalone --nproc-per-node '{layout}' '{memory}'
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: gradsnap
          path: reports/
