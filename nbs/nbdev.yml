project:
  output-dir: _docs

website:
  title: "offpolicy_nb"
  site-url: "/"
  description: "A book and a library on learning from logged decisions"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
