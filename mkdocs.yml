site_name: jaxreplay
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - Getting started: index.md
  - What to draw:
      - Views: views.md
      - Samplers: samplers.md
      - Options: options.md
      - Pools and reservoirs: pools.md
      - Your own views and samplers: custom.md
  - What to add:
      - Episodes: episodes.md
      - Env adapters: envs.md
  - Training loops:
      - Compiled loops: compiled_loops.md
      - Python loops: python_loops.md
      - Actors and a learner: actors.md
      - Testing: testing.md
  - Data:
      - Saving: saving.md
      - Datasets: datasets.md
      - Robot learning: robots.md
      - Memory: memory.md
  - Hardware:
      - Several devices and hosts: scale.md
      - GPUs and TPUs: accelerators.md
      - Performance: performance.md
  - Agents:
      - Examples and notebooks: examples.md
      - Recipes: recipes.md
      - Recipes for choosing data: recipes-choosing.md
      - Recipes for sequences: recipes-sequences.md
      - Recipes for goals and players: recipes-goals.md
  - Coming from another library: migrating.md
  - Troubleshooting: troubleshooting.md
  - Reference:
      - API: api.md
      - API, modules: api_modules.md
      - Views, samplers and options: details-drawing.md
      - Python loops: details-python.md
      - Saving: details-saving.md
      - Inputs and limits: inputs.md
      - Dataset formats: dataset_formats.md
      - Beside other libraries: comparison.md
      - Timings: timings.md
      - Compiled programs: programs.md
      - The save format: save_format.md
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
