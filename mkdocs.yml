site_name: ntklab
site_description: A laboratory for the neural tangent kernel
use_directory_urls: false
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
hooks: [scripts/site_hooks.py]
extra_css: [docs/site.css]
extra_javascript: [docs/site.js]
watch: [README.md, figures, notebooks, ntklab]

theme:
  name: material
  font: false
  icon: {logo: material/chart-bell-curve}
  features: [navigation.sections, navigation.footer, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Light}

markdown_extensions:
  - tables
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.arithmatex: {generic: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            show_labels: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            filters: ["!^_", "^__call__$"]
            extensions: [scripts/site_hooks.py:PlainEntries]

nav:
  - Home: README.md
  - Learn:
      - docs/tutorial.md
      - docs/terms.md
      - Gallery: figures/README.md
      - Notebooks:
          - Overview: notebooks/README.md
          - The lecture: notebooks/lecture.md
          - Lazy and rich: notebooks/lazy_and_rich.md
          - The kernel after training: notebooks/after_kernel.md
          - A population code: notebooks/population_code.md
  - Questions:
      - docs/sweep.md
      - docs/lazy.md
      - docs/predict.md
      - docs/own-data.md
      - docs/models.md
      - docs/fine-tuning.md
      - docs/influence.md
      - docs/mup.md
      - docs/population.md
      - docs/lecture.md
      - docs/clusters.md
  - Reference:
      - docs/conventions.md
      - docs/config.md
      - docs/commands.md
      - docs/data.md
      - docs/model-rules.md
      - docs/pytorch.md
      - docs/training.md
      - docs/verify.md
      - Theory: docs/theory.md
      - docs/numerics.md
      - docs/checks.md
      - docs/kernels.md
      - docs/python.md
      - docs/api.md
      - docs/run-format.md
      - docs/performance.md
      - CHANGELOG.md
      - docs/development.md
