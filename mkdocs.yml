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
  - Basics:
      - matrices.md
      - algebra.md
      - solving.md
      - gradients.md
  - Tasks:
      - boundary-conditions.md
      - time-stepping.md
      - saddle-points.md
      - batches.md
      - eigenproblems.md
      - nonlinear.md
      - lstsq.md
      - operators.md
      - cuda-graphs.md
      - distributed.md
      - layers.md
      - examples.md
  - Methods:
      - preconditioners.md
      - direct.md
      - triangular.md
  - Other libraries:
      - jax.md
      - torch-fem.md
      - backends.md
      - migrating.md
      - files.md
  - Reference:
      - api.md
      - gallery.md
      - platforms.md
      - benchmarks.md
      - architecture.md
