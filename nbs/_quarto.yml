project:
  type: website

format:
  html:
    theme: default
    css: styles.css
    toc: true
    format-links: false
    html-math-method: mathml  # with the default theme, the site loads nothing from the web
    grid:
      body-width: 900px

website:
  page-navigation: true
  sidebar:
    style: docked
    search: true
    collapse-level: 1
    contents:
      - index.ipynb
      - section: The problem
        contents: "0*.ipynb"
      - section: Bandit overfitting
        contents: "1*.ipynb"
      - section: Q-learning
        contents: "2*.ipynb"
      - section: Spurious minima
        contents: "3*.ipynb"
      - section: Evaluation
        contents: "4*.ipynb"
      - section: Learning in the wild
        contents: "5*.ipynb"
      - section: Practice
        contents: "6*.ipynb"
      - section: Experiments
        contents: "7*.ipynb"
      - section: Appendices
        contents: "9*.ipynb"
      - section: Internals
        contents: "internals/*.ipynb"

metadata-files: [nbdev.yml]
