# Self-consistency: the model works each sum eight times, and the commonest result wins. The accuracy is the share of
# `correct`. A sample that was cut off has no vote, and a sum that has only such samples counts as wrong.
name: self-consistency
model: HuggingFaceTB/SmolLM2-135M-Instruct
rows: 12
sample:
  a: {range: [2, 30]}
  b: {range: [2, 9]}
steps:
  - generate:
      column: solution
      prompt: "What is {{ a }} + {{ b }}?"
      samples: 8
      temperature: 0.7
      max_tokens: 32
      cut_off_column: cut_off
  - compute:
      result: none if cut_off else solution | regex_findall('\d+') | map('int') | list | last
  - vote: result
  - compute:
      correct: result == a + b
