site_name: jaxreplay
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - Getting started: index.md
  - Views and options: views.md
  - Samplers: samplers.md
  - Episodes and envs: episodes.md
  - Python loops: python_loops.md
  - Inputs and limits: inputs.md
  - Your own views and samplers: custom.md
  - Recipes: recipes.md
  - Recipes for sequences: recipes-sequences.md
  - Recipes for goals and players: recipes-goals.md
  - Examples: examples.md
  - Saving: saving.md
  - Datasets: datasets.md
  - Scale: scale.md
  - Performance: performance.md
  - GPUs and TPUs: accelerators.md
  - Coming from another library: migrating.md
  - Troubleshooting: troubleshooting.md
  - API reference: api.md
  - API reference, modules: api_modules.md
  - Architecture: architecture.md
exclude_docs: "*.py"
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
