name: minhash
source: docs.csv
model: scribe
rows: 2
steps:
  - generate: {column: text, prompt: "{{ doc }}"}
  - dedupe: {column: text, method: minhash, earlier_runs: true}
