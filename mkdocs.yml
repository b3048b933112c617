site_name: transformer-jax
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
theme: {name: readthedocs, highlightjs: false}
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
markdown_extensions: [md_in_html]
extra_css: [docs/site.css]
nav:
  - README.md
  - Text:
      - docs/translation.md
      - docs/language-modelling.md
      - docs/tuning.md
      - docs/generating.md
      - docs/benchmarks.md
      - docs/serving.md
      - docs/pretrained.md
  - Beyond text:
      - docs/pictures.md
      - docs/detection.md
      - docs/speech.md
      - docs/proteins.md
      - docs/forecasting.md
      - docs/recommendation.md
  - Learning:
      - docs/course.md
      - notebooks/1-attention-by-hand.md
      - notebooks/2-from-recurrence-to-the-transformer.md
      - notebooks/3-your-own-translator.md
      - notebooks/4-a-language-model.md
      - notebooks/5-published-models.md
      - notebooks/6-many-devices.md
      - notebooks/7-a-chat-model.md
      - docs/attention.md
      - docs/experiments.md
  - Running: [docs/data.md, docs/tokens.md, docs/runs.md, docs/sizing.md, docs/scaling.md, docs/experts.md, docs/clouds.md]
  - Reference: [docs/names.md, docs/settings.md, docs/api.md, docs/performance.md, docs/limits.md, CHANGELOG.md]
  - Developing: [docs/extending.md, docs/architecture.md, CONTRIBUTING.md]
