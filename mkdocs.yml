site_name: regformula
site_description: Regression with R-style formulas
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
  palette:
    - scheme: default
      primary: blue grey
      media: "(prefers-color-scheme: light)"
      toggle: {icon: material/weather-night, name: Dark theme}
    - scheme: slate
      primary: blue grey
      media: "(prefers-color-scheme: dark)"
      toggle: {icon: material/weather-sunny, name: Light theme}
nav:
  - Tutorial: index.md
  - Reference:
      - Formulas: grammar.md
      - Models: models.md
      - Weights: weights.md
      - Surveys: surveys.md
      - Estimating equations: gee.md
      - Missing data: missing.md
      - Instruments: instruments.md
      - Panels: panels.md
      - Policy evaluation: policy.md
      - Labels and counts: categories.md
      - Quantile and robust regression: quantiles.md
      - Survival and censoring: survival.md
      - Mixed models: mixed.md
      - Repeated measures: repeated.md
      - Curves: additive.md
      - Inference: inference.md
      - Choosing a model: selection.md
      - Lasso and ridge: lasso.md
      - Nonlinear curves: nonlinear.md
      - Tables and plots: output.md
      - Files: files.md
      - Saved models: saving.md
      - scikit-learn: sklearn.md
      - Large data: large-data.md
      - From statsmodels: statsmodels.md
      - Your own estimator: estimators.md
      - API: api.md
  - Gallery:
      - Penguins: gallery/penguins.ipynb
      - Line, plane and cubic: gallery/shapes.ipynb
      - A unit change: gallery/unit-change.ipynb
      - Birth weight: gallery/births.ipynb
      - ISLR: gallery/islr.ipynb
      - ISLR, curves: gallery/islr-curves.ipynb
      - The lasso in ISLR: gallery/islr-lasso.ipynb
      - A dose-response curve: gallery/dose-response.ipynb
      - Wooldridge: gallery/wooldridge.ipynb
      - Card and Mroz: gallery/instruments.ipynb
      - A gravity model: gallery/gravity.ipynb
      - An event study: gallery/event-study.ipynb
      - A staggered adoption: gallery/staggered.ipynb
      - An economics table: gallery/union-wages.ipynb
      - An epidemiological study: gallery/smoking.ipynb
      - A survey with missing covariates: gallery/missing-covariates.ipynb
      - Sleep and oats: gallery/mixed.ipynb
      - Survival with a competing risk: gallery/survival.ipynb
      - A trial with dropouts: gallery/trial.ipynb
  - Evidence:
      - Accuracy: accuracy.md
      - Speed: speed.md
  - How it works: internals.md
markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocs-jupyter:
      execute: true
      allow_errors: false
      cache: false
      include: ["*.ipynb"]
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            members_order: source
            inherited_members: true
            filters: ["!^_"]
