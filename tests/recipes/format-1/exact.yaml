name: exact
source: docs.csv
model: scribe
rows: 2
steps:
  - generate: {column: text, prompt: "{{ doc }}"}
  - dedupe: {column: text, method: exact, earlier_runs: true}
