"""A few prompts with their domains, for a command that is given none."""

PROMPTS = (
    (
        "maths",
        "A baker packs 12 rolls in each of 7 boxes and sells 19 rolls. How many are left? Reason step by step.",
    ),
    ("maths", "A train covers 150 miles in 3 hours. How far does it go in 5 hours? Reason step by step."),
    ("code", "Write a python function to find the largest number in a list."),
    ("code", "Write a python function to check whether a given string is a palindrome."),
    ("chat", "Describe a quiet morning in a fishing village."),
    ("chat", "What should I keep in mind when I adopt an old cat?"),
)
