# `./dev docs` builds the manual as a web site.
site_name: agentgpu
site_description: The control loop of LLM agents as a local service
site_dir: build/site
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # Web fonts would come from the network.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css:
  - site.css

markdown_extensions:
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 3
      # The same anchors as on GitHub.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false  # The stub describes the native module, so the site needs no build.
            docstring_section_style: list
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            extensions: [dataclasses, scripts/public_signatures.py]
            filters: ["!^_"]
            group_by_category: false
            heading_level: 3
            inherited_members: true
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Start:
      - Contents: index.md
      - start/tutorial.md
      - start/concepts.md
  - Building:
      - Agents in Python:
          - building/agents.md
          - building/tools.md
          - building/models.md
          - building/output.md
          - building/limits.md
          - building/shared-limits.md
          - building/usage.md
          - building/approvals.md
          - building/chats.md
          - building/recovery.md
          - building/watching.md
          - building/runs.md
          - building/service.md
          - building/context.md
          - building/hooks.md
          - building/attachments.md
          - building/mcp.md
          - building/sub-agents.md
          - building/runtimes.md
          - building/providers.md
      - Your own code or framework:
          - building/flows.md
          - building/pydantic-ai.md
          - building/openai-agents.md
          - building/langgraph.md
      - Programs and clients:
          - building/programs.md
          - building/presets.md
          - building/amounts.md
          - building/python-client.md
          - building/c-client.md
          - building/payloads.md
  - Operating:
      - operating/install.md
      - operating/configuration.md
      - operating/monitoring.md
      - operating/tracing.md
      - operating/runs.md
      - operating/sessions.md
      - operating/doctor.md
      - operating/durability.md
      - operating/backups.md
      - operating/clusters.md
      - operating/isolation.md
      - operating/shards.md
      - operating/troubleshooting.md
  - The GPU:
      - gpu/status.md
      - gpu/traces.md
      - gpu/plan.md
      - gpu/calibrate.md
      - gpu/replay.md
      - gpu/cohorts.md
      - gpu/check.md
  - Reference:
      - reference/python.md
      - reference/commands.md
      - reference/settings.md
      - reference/metrics.md
      - reference/language.md
      - reference/sharing.md
      - reference/json-lines.md
      - reference/limits.md
      - reference/journal-format.md
      - reference/store-format.md
      - reference/cluster-format.md
  - Internals:
      - internals/architecture.md
      - internals/engines.md
      - internals/cluster.md
      - internals/emulator.md
      - internals/testing.md
      - internals/promises.md
      - internals/performance.md
      - internals/benchmark.md
      - internals/peers.md
      - internals/mechanisms.md
