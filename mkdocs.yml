site_name: cardcp
site_description: Predictions that say how sure they are
use_directory_urls: false  # so that the pages also open from a folder; the search needs a server
strict: true
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy, search.highlight]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            members: false
            merge_init_into_class: true
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_labels: false
            show_source: false
            separate_signature: true
            line_length: 90
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}

nav:
  - index.md
  - tutorial.md
  - Jobs:
      - tables.md
      - images.md
      - forecasting.md
      - datasets.md
      - other-models.md
      - joint.md
      - multilabel.md
      - unfamiliar.md
      - drift.md
      - serving.md
      - training.md
      - clusters.md
      - extending.md
      - reproducing.md
  - Reference:
      - reference.md
      - api.md
      - files.md
      - metrics.md
      - data.md
      - results.md
      - comparison.md
      - architecture.md
      - citing.md
  - Methods:
      - models.md
      - calibration.md
      - papers.md
