site_name: lazyds
site_dir: build/site
strict: true
# So that the site also works from a folder, without a server.
use_directory_urls: false
exclude_docs: tools/
watch: [README.md, CONTRIBUTING.md, lazyds, notebooks]
hooks: [docs/tools/hooks.py]

theme:
  name: readthedocs
  # It would come from another host. Pygments colours the code when the site is built.
  highlightjs: false
extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/tools/signatures.py]
            heading_level: 2
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_labels: false
            separate_signature: true
            show_signature_annotations: true
            line_length: 80
            merge_init_into_class: true
            docstring_section_style: list
            members_order: source

nav:
  - index.md
  - Start here: [tutorial.md, concepts.md, layouts.md, choosing.md]
  - Reading data:
      - sources.md
      - images.md
      - samples.md
      - tables.md
      - arrays.md
      - hdf5.md
      - zarr.md
      - records.md
      - xarray.md
      - windows.md
      - downloads.md
      - network.md
  - Caches: [caching.md, preprocessing.md, growing.md, disk-space.md]
  - Training: [training.md, augmentation.md, lightning.md, accelerate.md, moments.md]
  - Notebooks:
      - notebooks.md
      - notebooks/explore.md
      - notebooks/preprocess.md
      - notebooks/resume.md
      - notebooks/forecast.md
  - Moving to lazyds: [from-h5py.md, from-timm.md, from-biggan.md, from-modelforge.md]
  - Reference:
      - api.md
      - reference/lazyds.md
      - reference/lazyds.torch.md
      - reference/lazyds.recipes.biggan.md
      - reference/lazyds.recipes.modelforge.md
      - cli.md
      - limits.md
      - benchmarks.md
      - format.md
  - Development: [code.md, contributing.md]
