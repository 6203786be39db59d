# Rejection sampling: the model tries each sum four times, and only a correct answer is kept.
name: arithmetic
model: HuggingFaceTB/SmolLM2-135M-Instruct
rows: 30
sample:
  a: {range: [2, 30]}
  b: {range: [2, 9]}
  thing: [apples, pencils, coins, stamps]
steps:
  - generate:
      column: solution
      prompt: "Sam has {{ a }} {{ thing }} and gets {{ b }} more. What is {{ a }} + {{ b }}?"
      regex: "[0-9]{1,2} \\+ [0-9] = [0-9]{1,2}\\. Sam has [0-9]{1,2} [a-z]{3,8}\\."
      samples: 4
      temperature: 0.8
      max_tokens: 32
  - filter: "solution == '%d + %d = %d. Sam has %d %s.' | format(a, b, a + b, a + b, thing)"
  - best: {by: "solution | length", lowest: true}
  - dedupe: solution
output:
  messages:
    user: "Sam has {{ a }} {{ thing }} and gets {{ b }} more. How many does Sam have?"
    assistant: "{{ solution }}"
