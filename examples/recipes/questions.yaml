# Questions and answers from documents, with a judge. The documents are made up.
name: questions
source: documents.csv
model: HuggingFaceTB/SmolLM2-135M-Instruct
rows: 20
steps:
  - generate:
      column: question
      prompt: "{{ text }}\n\nAsk one short question about this text."
      regex: "(What|When|Where|Who|Why|How) [A-Za-z0-9' ]{10,80}\\?"
      temperature: 0.9
      max_tokens: 40
  - dedupe: {column: question, method: minhash, earlier_runs: true}
  - generate:
      column: answer
      prompt: "{{ text }}\n\nAnswer in one sentence: {{ question }}"
      temperature: 0.3
      max_tokens: 64
  - judge:
      rubric: "Rate the answer from 1, if the text does not support it, to 5, if the text clearly does."
      prompt: "Text: {{ text }}\nQuestion: {{ question }}\nAnswer: {{ answer }}"
  - filter: "score >= 3"
output:
  splits: {train: 0.7, validation: 0.3}
  messages:
    user: "{{ text }}\n\n{{ question }}"
    assistant: "{{ answer }}"
