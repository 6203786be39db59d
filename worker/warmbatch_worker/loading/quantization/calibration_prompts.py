"""A small mix of tasks, scripts and lengths, for operators who give no calibration data. Their own is better."""

_TICKET = (
    "Subject: charged twice. On 3 March I ordered a desk lamp (order 88214) for $49.90, and my card was charged on the "
    "3rd and again on the 5th. I wrote to you last week and got only an automatic reply. The lamp itself arrived late, "
    "with a cracked shade. I would like the second payment back, and either a new shade or a discount."
)
_REPORT = (
    "The council met on Tuesday to discuss the old railway bridge, which has been closed to lorries since a check "
    "found rust in two of its five spans. Engineers offered three plans: patch it for 1.2 million and gain ten years, "
    "replace the deck for 4 million, or build a new bridge upstream for 11 million. Farmers said that the detour costs "
    "them an hour a day at harvest. Shopkeepers feared that a new site would take traffic away from the high street. "
    "The treasurer warned that only the first plan could be paid for without a loan. After four hours the council put "
    "off its vote until June, and asked for a count of the vehicles that cross each day."
)
_CODE = """def mean(values):
    total = 0
    for i in range(1, len(values)):
        total += values[i]
    return total / len(values)"""

PROMPTS = (
    "Why is the sea salty?",
    "Give three tips for keeping houseplants alive in winter.",
    f"Classify this ticket as billing, shipping or product, and explain why.\n\n{_TICKET}",
    "A train covers 210 km in 2.5 hours. What is its average speed? Show your steps.",
    "Write a Python function that checks whether a string is a palindrome.",
    "Explain the difference between a virus and a bacterium to a child.",
    "Translate into French: The museum is closed on Mondays, but the garden stays open.",
    f"Summarise this in two sentences.\n\n{_REPORT}",
    "Write a short poem about a lighthouse.",
    "What are the main causes of inflation?",
    'Return JSON with the keys "name", "city" and "age": Marta Silva, 41, has lived in Porto since 2009.',
    "Warum sind Blätter im Herbst gelb und rot?",
    f"Find the bug.\n\n```python\n{_CODE}\n```",
    "Write a polite email that moves a meeting from Thursday to Friday.",
    "请用两句话介绍一下长江。",
    "SELECT region, SUM(amount) FROM sales WHERE year = 2024 GROUP BY region; What does this query do?",
    "Is this review positive or negative? The battery died after a week, and support never answered.",
    "Describe how to cook rice, step by step.",
    "¿Cuál es la mejor época para visitar los Andes, y por qué?",
    "Solve for x: 3x^2 - 12x + 9 = 0.",
    "| fruit | price |\n|---|---|\n| apple | 0.40 |\n| mango | 1.35 |\n| pear | 0.55 |\nWhich is dearest?",
    "Tell a very short story about a robot who is afraid of rain.",
    "Объясни, как работает холодильник.",
    "hi!! 😀 can u recommend a film for tonight",
    "Compare renting and buying a home.",
    "What does a compiler do, and how does it differ from an interpreter?",
    "List the planets in order of their distance from the Sun.",
    "Correct the grammar: Me and him goes to the libary every days.",
    f"{_REPORT}\n\nWho opposed a new bridge, and what was their reason?",
    "Suggest five names for a bakery, with a slogan for each.",
    "What is 17% of 2,350?",
    "Write a shell command that counts the lines in every .csv file below a folder.",
)
