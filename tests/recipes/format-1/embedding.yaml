name: embedding
source: docs.csv
model: scribe
rows: 2
steps:
  - generate: {column: text, prompt: "{{ doc }}"}
  - embed: {column: text, model: scribe-e}
  - dedupe: {column: text, method: embedding, earlier_runs: true}
