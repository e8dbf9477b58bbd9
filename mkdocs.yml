site_name: Manifold
site_description: A store and retrieval service for transformer activations
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: hooks/
hooks: [docs/hooks/pages.py]
watch: [manifold, CHANGELOG.md]

nav:
  - Home: index.md
  - Concepts: concepts.md
  - Guides:
      - guides/memory.md
      - guides/labels.md
      - guides/neighbors.md
      - guides/vllm.md
      - guides/checkpoints.md
      - guides/experiments.md
      - guides/safety.md
      - guides/serving.md
      - guides/analysis.md
  - Reference:
      - reference/python.md
      - reference/shell.md
      - reference/http.md
      - reference/limits.md
      - reference/formats.md
      - reference/engine-protocol.md
      - reference/storage.md
  - Studies:
      - Memory in a chat: studies/memory.md
      - Compact checkpoints: studies/checkpoints.md
      - A code word: studies/code-word.md
      - Stacking mounts: studies/stacking.md
      - Concept attention: studies/concept-attention.md
      - The KV cache: studies/kv-persistence.md
      - Compiled mounts: studies/graph-native.md
      - A map between models: studies/map.md
      - An adapter: studies/adapter.md
      - A persona: studies/persona.md
  - Performance: performance.md
  - Accuracy and reliability: evaluation.md
  - Architecture: architecture.md
  - Changelog: changelog.md

theme:
  name: material
  font: false # The theme would fetch its fonts from another site.
  logo: assets/icon.svg
  favicon: assets/icon.svg
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.top
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: white
      toggle: {icon: material/weather-night, name: Use the dark theme}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: black
      toggle: {icon: material/weather-sunny, name: Use the light theme}
extra_css: [assets/site.css]
extra:
  # A copy of npm's iframe-worker 1.0.4, which lets search work in a page opened from disk.
  polyfills: [assets/iframe-worker.js]

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - offline
  - search:
      # A name such as search_many, top-p or X-Manifold-Scope stays one word.
      separator: '(?:[\s./,:;=()\[\]{}"`]|--)+'
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/hooks/record_fields.py]
            docstring_section_style: list
            heading_level: 3
            line_length: 80
            members: false
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
