site_name: tsolve
site_description: Differentiable sparse linear algebra for PyTorch
use_directory_urls: false
theme:
  name: readthedocs
exclude_docs: __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.betterem:
      smart_enable: all  # So that the stars in (*batch, n) are not emphasis.
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
nav:
  - index.md
  - Guide:
      - solving.md
      - gradients.md
      - matrices.md
      - algebra.md
      - preconditioners.md
      - direct.md
      - triangular.md
      - lstsq.md
      - eigenproblems.md
      - nonlinear.md
      - backends.md
      - layers.md
      - distributed.md
      - files.md
      - gallery.md
      - migrating.md
      - examples.md
  - Reference:
      - api.md
      - benchmarks.md
      - architecture.md
