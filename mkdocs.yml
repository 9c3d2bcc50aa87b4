site_name: ringloom
use_directory_urls: false  # so that site/index.html opens without a server
exclude_docs: hooks/
watch: [src, README.md, SECURITY.md, CONTRIBUTING.md, CHANGELOG.md]
hooks: [docs/hooks/reference.py, docs/hooks/repository.py]

theme:
  name: material
  font: false  # no request to another host
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # importing PyTorch would take longer than the whole build
            filters: ["!^_"]
            inherited_members: [save, to_bytes, names, then, before, after, replace, solve]
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_source: false

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Guides:
      - text.md
      - tables.md
      - training.md
      - serving.md
      - parties.md
      - gpu.md
      - distribution.md
      - extending.md
      - engine.md
      - fusion.md
  - Explanations:
      - ckks.md
      - accuracy.md
      - guard.md
      - packing.md
      - placement.md
      - bootstrapping.md
      - compiler.md
      - architecture.md
      - SECURITY.md
      - performance.md
  - Reference:
      - models.md
      - command-line.md
      - files.md
      - glossary.md
      - reference/ringloom.md
      - reference/ringloom.compile.md
      - reference/ringloom.ir.md
      - reference/ringloom.jit.md
      - reference/ringloom.backend.md
      - reference/commands.md
      - operations.md
      - reference/modules.md
  - CHANGELOG.md
  - CONTRIBUTING.md
