site_name: jaxreplay
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - Getting started: index.md
  - Views and options: views.md
  - Episodes and envs: episodes.md
  - Recipes: recipes.md
  - Examples: examples.md
  - Saving: saving.md
  - Datasets: datasets.md
  - Scale: scale.md
  - Performance: performance.md
  - GPUs and TPUs: accelerators.md
  - Coming from another library: migrating.md
  - API reference: api.md
  - Architecture: architecture.md
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
