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
  - From the study to the call: studies.md
  - Formulas and data:
      - Formulas: grammar.md
      - Weights: weights.md
      - Surveys: surveys.md
      - Missing data: missing.md
      - Files: files.md
      - Large data: large-data.md
  - Models:
      - Linear models and GLMs: models.md
      - Categories and counts: categories.md
      - Survival and censoring: survival.md
      - Quantile and robust regression: quantiles.md
      - Smooth curves: additive.md
      - Nonlinear curves: nonlinear.md
      - Lasso and ridge: lasso.md
  - Groups and time:
      - Mixed models: mixed.md
      - Repeated measures: repeated.md
      - Estimating equations: gee.md
      - Panels: panels.md
      - Instruments: instruments.md
      - Policy evaluation: policy.md
  - After the fit:
      - Standard errors and tests: inference.md
      - Marginal effects and means: effects.md
      - Choosing a model: selection.md
      - Tables and plots: output.md
      - Saved models: saving.md
  - For programmers:
      - From statsmodels: statsmodels.md
      - scikit-learn: sklearn.md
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
