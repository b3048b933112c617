site_name: transformer-jax
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
theme: {name: readthedocs, highlightjs: false}
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
nav:
  - README.md
  - Text:
      - docs/translation.md
      - docs/language-modelling.md
      - docs/sizing.md
      - docs/tuning.md
      - docs/benchmarks.md
      - docs/generating.md
      - docs/serving.md
      - docs/pretrained.md
  - Beyond text:
      - docs/pictures.md
      - docs/detection.md
      - docs/speech.md
      - docs/proteins.md
      - docs/forecasting.md
      - docs/recommendation.md
  - Attention: [docs/attention.md, docs/experiments.md]
  - Running: [docs/data.md, docs/tokens.md, docs/runs.md, docs/scaling.md, docs/experts.md, docs/clouds.md, docs/performance.md]
  - Reference: [docs/settings.md, docs/api.md, docs/limits.md, CHANGELOG.md]
  - Developing: [docs/extending.md, docs/architecture.md, CONTRIBUTING.md]
